"""How much disk a run will take, before it takes any."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cluster.bench.workloads import Conversation
from cluster.train.run import Folder, TrainingRecipe
from configs.models.model_config import ModelConfig

_BYTES_PER_TOKEN = 3
_TEMPLATE_TOKENS = 32
# Float32 weights and up to two moments, in the last save and in the one being written; then two exports.
_BYTES_PER_TRAINED_WEIGHT = 2 * 12 + 2 * 2


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes, and assume that every answer runs to its full length."""

    hidden_states: int
    head: int
    stored: int
    """What an earlier run has already written."""
    free: int

    @property
    def needed(self) -> int:
        return max(0, self.hidden_states + self.head - self.stored)


def estimate(
    recipe: TrainingRecipe,
    target: ModelConfig,
    prompts: Iterable[Conversation],
    folder: Folder,
    donor: Folder | None,
) -> Estimate:
    lengths = (len(json.dumps(each, ensure_ascii=False).encode()) // _BYTES_PER_TOKEN for each in prompts)
    tokens = sum(min(_TEMPLATE_TOKENS + each + recipe.max_tokens, recipe.batch_tokens) for each in lengths)
    width, states = target.hidden, len({*recipe.taps, target.layers})
    layer = 6 * width**2 + 3 * width * (target.count("intermediate_size") or 3 * width)
    trained = recipe.layers * layer + len(recipe.taps) * width**2
    frozen = (target.vocabulary + recipe.vocabulary) * width
    nearest = next(path for path in (folder.root, *folder.root.parents) if path.exists())
    answered = donor or (folder if folder.answers.exists() else None)
    linked = size_of(donor.samples) if donor and donor.root.stat().st_dev == nearest.stat().st_dev else 0
    return Estimate(
        hidden_states=size_of(answered.samples) if answered else tokens * (2 * states * width + 8),
        head=trained * _BYTES_PER_TRAINED_WEIGHT + 2 * 2 * frozen,
        stored=size_of(folder.root) + size_of(folder.private) + linked,
        free=shutil.disk_usage(nearest).free,
    )


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def spoken(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
