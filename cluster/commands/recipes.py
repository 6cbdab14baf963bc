"""`specfleet recipes`: what ships, in a list or one at a time."""

from dataclasses import dataclass

from cluster.common.console import out, print_columns
from configs.load.catalogue import recipe_names
from configs.load.loading import load_fleet
from configs.schema.credentials import hidden


@dataclass(frozen=True)
class Recipe:
    name: str
    model: str
    accelerator: str | None
    tensor_parallel: int
    method: str | None
    drafter: str | None
    max_k: int | None


def listing() -> list[Recipe]:
    return [_described(name) for name in recipe_names()]


def print_listing() -> None:
    rows = [
        (r.name, r.model, str(r.tensor_parallel), str(r.max_k), r.drafter or "its own") for r in listing()
    ]
    print_columns([("recipe", "target", "TP", "max_k", "drafter"), *rows])
    out.print("\nA name may leave out the method (for a target's first) and the GPU (for MI355X).")
    out.print("No GPU recipe has been run on hardware by this project.")


def written_out(name: str) -> object:
    """A fleet file that needs no other."""
    return hidden(load_fleet(name).fleet.model_dump(exclude_unset=True))


def _described(name: str) -> Recipe:
    (model,) = load_fleet(name).fleet.models
    drafting = (s.method, s.drafter, s.max_k) if (s := model.speculation) else (None, None, None)
    return Recipe(name, model.model, model.accelerator, model.tensor_parallel, *drafting)
