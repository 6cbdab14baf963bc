"""The `ray up` files that ship. Run this to write them again."""

from pathlib import Path

import yaml

from cluster.launch import ssh_key
from cluster.launch.host_list import Host
from cluster.launch.ray_file import SOURCE, Launch, content

FOLDER = Path(__file__).parents[3] / "cluster" / "launch"

_USE = """\
# Put in your own addresses and user. Then, from the root of a checkout:
#   specfleet cluster authorize cluster/launch/{name}.yaml
#   ray up -y cluster/launch/{name}.yaml
# `specfleet cluster write` makes such a file from a list of hosts. See docs/cluster.md.
"""
_NOT_RUN = "# It has not run on hardware.\n"
_LARGE = [Host("10.0.0.1", "MI355X", 8), Host("10.0.0.2", "MI355X", 8)]
EXAMPLES = {
    "mi355x": ("MI355X hosts, with the ROCm image built on each.", _LARGE, "qwen3-8b"),
    "mixed": (
        "MI355X hosts for targets, and a cheaper one for their drafters.",
        [*_LARGE, Host("10.0.0.3", "MI300X", 8, "drafters")],
        f"{SOURCE}/cluster/launch/mixed-fleet.yaml",
    ),
    "cpu": (
        "Hosts without GPUs or Docker. Each needs Python 3.11 with venv, make and rsync.",
        [Host("10.0.0.1", "cpu"), Host("10.0.0.2", "cpu")],
        "cpu-tiny",
    ),
}


def text(name):
    title, hosts, fleet = EXAMPLES[name]
    launch = Launch(
        "specfleet", hosts, "ubuntu", f"{ssh_key.FOLDER}/{name}", fleet, name != "cpu", checkout="."
    )
    header = f"# {title}\n{_USE.format(name=name)}{_NOT_RUN if launch.in_docker else ''}"
    return header + yaml.safe_dump(content(launch), sort_keys=False, width=1000)


if __name__ == "__main__":
    for name in EXAMPLES:
        (FOLDER / f"{name}.yaml").write_text(text(name))
