"""Writing a fleet of one model, with its checkpoints, and checking it."""

import json

import yaml

from configs.checks.preflight import check_file
from tests.configs.published import QWEN


def write(folder, target=QWEN, drafter=None, speculation=None, **keys):
    """A config that is given as bytes is written as it is."""
    model = {"name": "m", "model": "./target", **keys}
    if drafter is not None or speculation is not None:
        model["speculation"] = ({} if drafter is None else {"drafter": "./drafter"}) | (speculation or {})
    for name, config in (("target", target), ("drafter", drafter)):
        (folder / name).mkdir(exist_ok=True)
        content = config if isinstance(config, bytes) else json.dumps(config).encode()
        (folder / name / "config.json").write_bytes(content)
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"models": [model]}, sort_keys=False))
    return folder / "fleet.yaml"


def check(folder, *args, **keys):
    return check_file(write(folder, *args, **keys))
