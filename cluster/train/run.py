"""A training run: its plan, and the folder that holds its progress and its result."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autoscale.speculation.trial import Tally
from cluster.common.console import err
from configs.errors import UserError

T = TypeVar("T")
PRIVATE_PARTS = HELD_OUT, TRAINED_ON, WORK = "held-out", "trained-on.txt", "work"


class TrainingRecipe(msgspec.Struct, frozen=True):
    """What must stay the same for a run to be resumed."""

    target: str
    revision: str | None
    method: str
    parent: str | None
    """The head that is fine-tuned."""
    prompts: str
    """A digest of the training prompts."""
    taps: list[int]
    max_tokens: int
    temperature: float
    depth: int
    layers: int
    vocabulary: int
    batch_tokens: int
    lr: float


class TrainingPlan(msgspec.Struct, frozen=True):
    recipe: TrainingRecipe
    steps: int | None
    model: dict[str, Any]
    """The fleet file's entry, without `speculation`."""
    version: int = 1
    held_out: int = 0
    """In a round of learning, the prompts are `Text`s, and so many of the last are for judging the result."""
    seconds: float | None = None
    """How long such a round may train."""


class Text(msgspec.Struct, frozen=True):
    """A prompt, and the answer that the target has already given."""

    tokens: list[int]
    prompt_tokens: int


class Judgement(msgspec.Struct, frozen=True):
    """For each held-out text or batch: what the drafter guessed of it, before and after training."""

    before: list[Tally]
    after: list[Tally]


class Sample(msgspec.Struct, frozen=True):
    number: int
    prompt_tokens: int
    tokens: int


class Answers(msgspec.Struct, frozen=True):
    samples: list[Sample]
    too_long: int


class StageProgress(msgspec.Struct, frozen=True):
    activity: str
    done: int = 0
    total: int | None = None
    loss: float | None = None


class TrainingOutcome(msgspec.Struct, frozen=True):
    recipe: TrainingRecipe
    prompts: int
    too_long: int
    answer_tokens: int
    losses: list[float]
    """One for each step."""
    resumed_at: int
    version: int = 1


@dataclass(frozen=True)
class Folder:
    """`root` holds the head, which people publish. Everything derived from prompts is in `private`."""

    root: Path

    @classmethod
    def at(cls, given: Path) -> "Folder":
        try:
            return cls(given.expanduser().resolve())
        except (OSError, RuntimeError) as error:
            raise UserError(f"{given} cannot be found ({error}); give the folder's full path") from None

    @property
    def private(self) -> Path:
        return self.root.parent / f"{self.root.name}.private"

    def _part(self, name: str) -> Path:
        """Older runs kept this part beside the head. It stays there until `migrate` moves it."""
        return self.root / name if (self.root / name).exists() else self.private / name

    @property
    def outcome(self) -> Path:
        return self.root / "training.json"

    @property
    def held_out(self) -> Path:
        return self._part(HELD_OUT)

    @property
    def trained_on(self) -> Path:
        return self._part(TRAINED_ON)

    @property
    def work(self) -> Path:
        return self._part(WORK)

    @property
    def plan(self) -> Path:
        return self.work / "plan.json"

    @property
    def prompts(self) -> Path:
        return self.work / "prompts.jsonl"

    @property
    def samples(self) -> Path:
        return self.work / "samples"

    @property
    def answers(self) -> Path:
        return self.work / "answers.json"

    @property
    def judgement(self) -> Path:
        return self.work / "judgement.json"

    @property
    def state(self) -> Path:
        return self.work / "state.pt"

    @property
    def progress(self) -> Path:
        return self.work / "progress.json"

    @property
    def failure(self) -> Path:
        return self.work / "failure.json"

    @property
    def log(self) -> Path:
        return self.work / "log.txt"

    def sample(self, number: int) -> Path:
        return self.samples / f"{number}.safetensors"

    def fingerprints(self) -> set[str]:
        """Identify the prompts that this head, or one that it was fine-tuned from, was trained on."""
        if os.access(self.trained_on, os.R_OK):  # It may be another user's.
            return set(self.trained_on.read_text().split())
        if self.outcome.exists():
            problem = f"cannot read {self.trained_on}, so prompts that this head has seen may count as new"
            err.print(f"warning: {problem}; keep {self.private.name} beside the head", style="yellow")
        return set()

    def held_out_files(self) -> list[Path]:
        return sorted(self.held_out.glob("*.jsonl")) if os.access(self.held_out, os.R_OK) else []


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this yields. A kill or a power cut leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write(path: Path, content: object) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content if isinstance(content, bytes) else msgspec.json.encode(content))


def read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged, or from another version of specfleet: {error}") from None


def read_texts(folder: Folder) -> list[Text]:
    return msgspec.json.Decoder(Text).decode_lines(folder.prompts.read_bytes())


def read_if_there(path: Path, kind: type[T]) -> T | None:
    return read(path, kind) if path.exists() else None
