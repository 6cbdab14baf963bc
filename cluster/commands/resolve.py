"""`specfleet resolve`: exactly what vLLM is given for each model, secrets aside."""

import shlex
from dataclasses import dataclass

from cluster.common.checked_fleet import resolved_fleet
from configs.load.loading import load_fleet
from configs.schema.credentials import HIDDEN, hidden
from configs.schema.fleet import Model
from configs.schema.pool import pool_model, pool_name
from serve.engine.options import (
    Options,
    command_line,
    engine_environment,
    engine_options,
    pool_environment,
    pool_options,
)


@dataclass(frozen=True)
class EngineCommand:
    name: str
    env: dict[str, str]
    options: Options
    command: list[str]


def launches(source: str) -> list[EngineCommand]:
    found, pools = [], {}
    for model in resolved_fleet(load_fleet(source).fleet).models:
        found.append(_launch(model.name, model, engine_options(model), engine_environment(model)))
        if (name := pool_name(model)) and (pool := pool_model(model)):
            pools[name] = _launch(name, pool, pool_options(pool), pool_environment(pool))
    return [*found, *pools.values()]


def _launch(name: str, model: Model, options: Options, env: dict[str, str]) -> EngineCommand:
    options = hidden(options)
    command = ["vllm", "serve", model.model, *command_line(options | {"model": None})]
    return EngineCommand(name, hidden(env), options, command)


def shell_command(launch: EngineCommand) -> str:
    """One variable or option a line. A secret variable is left for the shell to supply."""
    lines = [
        f'{shlex.quote(name)}="${name}"'
        if value == HIDDEN and name.isidentifier()
        else f"{shlex.quote(name)}={shlex.quote(value)}"
        for name, value in launch.env.items()
    ]
    lines.append(shlex.join(launch.command[:3]))
    for word in launch.command[3:]:
        flag, equals, value = word.partition("=")
        if word.startswith("--"):
            lines.append(f"  {shlex.quote(flag)}{equals and '=' + shlex.quote(value)}")
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return f"# {launch.name}\n" + " \\\n".join(lines)
