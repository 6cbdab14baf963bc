"""A fleet as a config for plain `serve deploy`, or for a RayService's `serveConfigV2`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml

from cluster.console import err, print_json
from cluster.deploy import listening
from cluster.deploy.running import GATEWAY
from cluster.deploy.wanted import engines_of
from configs import snapshots
from configs.credentials import is_secret
from configs.errors import UserError
from configs.fleet import Model
from configs.pool import pool_name
from serve.gateway import Listener
from serve.hooks import serve_settings


def print_config(models: Sequence[Model], options: listening.Options, as_json: bool) -> None:
    content = config(models, listening.merged(options, None, gateways=1))
    if as_json:
        print_json(content)
    else:
        print(yaml.safe_dump(content, sort_keys=False), end="")


def config(models: Sequence[Model], listener: Listener) -> dict[str, Any]:
    """Serve restarts an application whose arguments change, so each is given only its own model."""
    written = {model.name: _written(model) for model in models}
    public = [Model.model_validate(each) for each in written.values()]
    applications = []
    for engine in engines_of(public):
        owner = next(m for m in public if engine.name == (pool_name(m) if engine.is_pool else m.name))
        applications.append(_application(engine.application, {"models": [written[owner.name]]}))
    gateway = {"models": [_written(model, warns=False) for model in models], "listener": asdict(listener)}
    return serve_settings() | {"applications": [*applications, _application(GATEWAY, gateway)]}


def build(arguments: dict[str, Any]) -> Any:
    """Serve calls this on the cluster. Each replica then downloads the weights that its host lacks."""
    from serve.applications import fleet_applications

    models = [Model.model_validate(each) for each in arguments["models"]]
    listener = Listener(**arguments.get("listener", {"host": "127.0.0.1", "port": 0}))
    targets = fleet_applications(models, list(map(snapshots.pinned, models)), listener)
    return next(target.target for target in targets if target.name == arguments["application"])


def _application(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = {"application": name, **arguments}
    return {"name": name, "route_prefix": None, "import_path": f"{__name__}:build", "args": arguments}


def _written(model: Model, warns: bool = True) -> dict[str, Any]:
    """Without secrets, since Ray's dashboard shows the config."""

    def public(data: Any, section: str) -> Any:
        if not isinstance(data, dict):
            return data
        secret = [key for key, value in data.items() if section and is_secret(key, value)]
        if secret and section != "env":
            raise UserError(
                f"{model.name}: `{secret[0]}` would show in Ray's dashboard; use `specfleet deploy`"
            )
        for key in secret if warns else ():
            err.print(
                f"warning: {key} is left out of {model.name}; start Ray with it on every host", style="yellow"
            )
        inner = {key: section or (key if key in ("env", "engine") else "") for key in data}
        return {key: public(value, inner[key]) for key, value in data.items() if key not in secret}

    return dict(public(model.model_dump(mode="json", exclude_unset=True), ""))
