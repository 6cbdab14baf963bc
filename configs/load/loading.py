"""From a file or a recipe's name to a fleet."""

from dataclasses import dataclass
from pathlib import Path

from configs.files.validation import validated
from configs.files.yaml_file import YamlFile
from configs.load.catalogue import find
from configs.load.extending import read_extended
from configs.schema.fleet import Fleet

DEFAULT_RECIPE = "cpu-demo"


@dataclass(frozen=True)
class FleetFile:
    fleet: Fleet
    source: YamlFile


def load_fleet(file_or_recipe: str | Path) -> FleetFile:
    source = read_extended(find(str(file_or_recipe)))
    return FleetFile(validated(Fleet, source), source)
