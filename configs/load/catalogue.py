"""The shipped recipes, by name: `TARGET[-METHOD][-GPU]`."""

import functools
from dataclasses import dataclass
from pathlib import Path

import yaml

from configs.errors import UserError
from configs.files.section import suggestion
from configs.schema.fleet import RAY_ACCELERATOR_TYPES

RECIPES = Path(__file__).parents[1] / "recipes"


@dataclass(frozen=True)
class Source:
    """A fleet file, and what a recipe's name chooses in it."""

    path: Path
    drafter: int = 0
    """An index into the file's `drafters`."""
    accelerator: str | None = None


def recipe_names() -> list[str]:
    """The full name of every combination of target, drafter and GPU."""
    return [names[0] for path in _files() for names, _ in _combinations(path)]


def find(name: str, folder: Path = Path()) -> Source:
    """Finds a file relative to `folder`, or else a recipe of that name."""
    try:
        path = folder / Path(name).expanduser()
        is_file, exists = path.is_file(), path.exists()
    except (OSError, ValueError, RuntimeError):
        raise UserError(f"{name!r:.80} is not a usable path") from None
    wanted = _bare(name)
    for file in _files():
        if not is_file and wanted.startswith(file.stem):
            for names, source in _combinations(file):
                if wanted in names:
                    return source
    if exists:
        return Source(path)
    known = [each for file in _files() for names, _ in _combinations(file) for each in names]
    fix = suggestion(wanted, known, "`specfleet recipes` lists the recipes, such as cpu-demo and cpu-tiny")
    raise UserError(f"{name}: no such file or recipe; {fix}")


def _files() -> list[Path]:
    return sorted(RECIPES.glob("*.yaml"))


@functools.cache
def _combinations(path: Path) -> list[tuple[list[str], Source]]:
    """A recipe file's variants. Each has its full name first, then the short names that omit a default."""
    recipe = yaml.safe_load(path.read_bytes())
    if "drafters" not in recipe:
        return [([path.stem], Source(path))]
    found = []
    for index, drafter in enumerate(recipe["drafters"]):
        methods = [f"-{drafter['speculation']['method']}", *([""] if index == 0 else [])]
        for gpu in RAY_ACCELERATOR_TYPES:
            gpus = [f"-{gpu}", *([""] if gpu == recipe["models"][0]["accelerator"] else [])]
            names = [_bare(path.stem + method + end) for method in methods for end in gpus]
            found.append((names, Source(path, index, gpu)))
    return found


def _bare(name: str) -> str:
    return name.lower().replace("_", "-")
