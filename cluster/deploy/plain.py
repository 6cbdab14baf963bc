"""A fleet as a config for plain `serve deploy`, or for a RayService's `serveConfigV2`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from cluster.common.client import DEFAULT_PORT
from cluster.common.console import err, print_json
from cluster.deploy import listening, references
from cluster.deploy.portable_yaml import portable_yaml
from cluster.deploy.wanted import engines_of
from configs.errors import UserError
from configs.models import snapshots
from configs.schema.fleet import Model
from configs.schema.pool import pool_name
from serve.protocol.endpoint import GATEWAY_APPLICATION, Listener
from serve.ray.controller import serve_settings
from serve.ray.deployments import one_replica_at_a_time


def print_config(
    models: Sequence[Model], options: listening.Options, keys_file: Path | None, as_json: bool
) -> None:
    """Without a key or `--allow-anonymous`, gateways that listen on every interface refuse all requests."""
    if keys_file and not keys_file.is_absolute():
        raise UserError("a printed config holds no keys; give --keys the full path of a file on the hosts")
    default = Listener("0.0.0.0", DEFAULT_PORT, keys_file=str(keys_file) if keys_file else None)
    content = config(models, listening.merged(options, default, gateways=1))
    for variable, place in references.written(models)[1].items():
        err.print(f"Start Ray on every host with {variable} set to {place}.", style="yellow")
    if as_json:
        print_json(content)
    else:
        print(portable_yaml(content), end="")


def config(models: Sequence[Model], listener: Listener) -> dict[str, Any]:
    """Serve restarts an application whose arguments change, so each is given only its own model."""
    written, _ = references.written(models)
    applications, pods = [], {"in_pods": True} if listener.in_pods else {}
    for engine in engines_of(models):
        names = [pool_name(model) if engine.is_pool else model.name for model in models]
        applications.append(
            _application(engine.application, {"models": [written[names.index(engine.name)]], **pods})
        )
    gateway = {"models": written, "listener": msgspec.to_builtins(listener)}
    return serve_settings() | {"applications": [*applications, _application(GATEWAY_APPLICATION, gateway)]}


def build(arguments: dict[str, Any]) -> Any:
    """Serve calls this on the cluster. Each replica then downloads the weights that its host lacks.

    Users keep printed configs, so this function's import path and arguments must not change.
    """
    from serve import applications
    from serve.state import pins, replica_config

    models = [_model(references.filled(each)) for each in arguments["models"]]
    on_disk, name = list(map(snapshots.pinned, models)), arguments["application"]
    unused = {"host": "127.0.0.1", "port": 0, "in_pods": arguments.get("in_pods", False)}
    listener = Listener(**arguments.get("listener", unused))
    targets = {each.name: each for each in applications.fleet_applications(models, on_disk, listener)}
    if name not in targets:
        raise UserError(
            f"the variables of {models[0].name}'s pool differ from the fleet file that this config was "
            "printed from; make them agree, and print it again"
        )
    if name == GATEWAY_APPLICATION:  # Only this one is given the whole fleet.
        pins.follow(models)
    else:
        replica_config.store(applications.replica_models(models, on_disk))
    if listener.in_pods:  # A new engine gets a new pod. A gateway's pod has another gateway meanwhile.
        return one_replica_at_a_time(targets[name], name != GATEWAY_APPLICATION).target
    return targets[name].target


def _model(data: dict[str, Any]) -> Model:
    try:
        return Model.model_validate(data)
    except ValidationError as error:  # Its own text quotes the input, and Serve would show that.
        problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        raise UserError(*problems) from None


def _application(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = {"application": name, **arguments}
    return {"name": name, "route_prefix": None, "import_path": f"{__name__}:build", "args": arguments}
