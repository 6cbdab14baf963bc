"""One drafter's folder under `learn.dir`. Its history tells every replica which weights to draft with."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from configs.models.snapshots import portable
from configs.schema.fleet import Model
from serve.learning.samples import SampleStore
from serve.protocol.reports import LearningRound

KEPT_DRAFTERS, KEPT_ROUNDS = 3, 200
LOCK_TIMEOUT_S = 30


class _History(msgspec.Struct):
    version: Literal[1]
    rounds: list[LearningRound]


def serving(rounds: list[LearningRound]) -> LearningRound | None:
    """The round whose drafter is in use. None means the fleet file's own."""
    return next((each for each in reversed(rounds) if each.outcome == "promoted"), None)


@dataclass(frozen=True)
class LearningFolder:
    root: Path

    @classmethod
    def of(cls, on_disk: Model) -> Self:
        """Another target or drafter gets another folder, since the tokens and the weights would not fit."""
        assert on_disk.speculation
        assert on_disk.speculation.learn
        described = repr((on_disk.name, portable(on_disk).checkpoints, on_disk.engine.get("tokenizer")))
        name = re.sub(r"[^\w.-]", "_", on_disk.name, flags=re.ASCII)
        return cls(
            Path(
                on_disk.speculation.learn.dir, f"{name}-{hashlib.sha256(described.encode()).hexdigest()[:12]}"
            )
        )

    @property
    def samples(self) -> SampleStore:
        return SampleStore(self.root / "samples")

    def create(self) -> None:
        self.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.root, self.root / "samples", self.root / "rounds"):
            folder.mkdir(mode=0o700, exist_ok=True)
        if not (ignored := self.root / ".gitignore").exists():
            ignored.write_text("*\n")

    def with_predecessors(self) -> list["LearningFolder"]:
        """Also the folders of this model's earlier targets and drafters, whose text must expire too."""
        pattern = self.root.name[:-12] + "[0-9a-f]" * 12
        return [LearningFolder(each.parent) for each in self.root.parent.glob(f"{pattern}/samples")]

    def drafter(self, number: int) -> Path:
        return self.root / "rounds" / str(number)

    def lock(self, name: Literal["round", "swap", "history"], timeout_s: float = 0) -> FileLock:
        return FileLock(self.root / f"{name}.lock", timeout_s, thread_local=False)

    def rounds(self) -> list[LearningRound]:
        try:
            return msgspec.json.decode((self.root / "history.json").read_bytes(), type=_History).rounds
        except FileNotFoundError:
            return []

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[LearningRound]]:
        with self.lock("history", LOCK_TIMEOUT_S):
            yield (rounds := self.rounds())
            kept = [each for each in rounds[:-KEPT_ROUNDS] if each.outcome == "promoted"] + rounds[
                -KEPT_ROUNDS:
            ]
            with (partial := self.root / ".history.partial").open("wb") as file:
                file.write(msgspec.json.format(msgspec.json.encode(_History(1, kept))))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.root / "history.json")

    def update(self, number: int, **changes: Any) -> None:
        with self.editing() as rounds:
            rounds[:] = [replace(each, **changes) if each.number == number else each for each in rounds]

    def roll_back(self, number: int, why: str) -> None:
        """Back to the drafter before it, or to the fleet file's if that one is no longer kept."""
        with self.editing() as rounds:
            for place, each in enumerate(rounds):
                if each.outcome == "promoted" and each.number == number:
                    rounds[place] = replace(each, outcome="rolled back", note=why)

    def tidy(self) -> None:
        """Call it with the `round` lock. It removes what a round leaves, also one that was killed."""
        rounds = self.rounds()
        promoted = [each.number for each in rounds if each.outcome == "promoted"]
        for number in promoted[:-KEPT_DRAFTERS]:
            self.update(number, outcome="replaced")
        for each in (each for each in rounds if each.outcome == "running"):
            self.update(each.number, outcome="failed", note="it was stopped before its end")
        for folder in set(self.root.glob("rounds/*")) - set(map(self.drafter, promoted[-KEPT_DRAFTERS:])):
            shutil.rmtree(folder, ignore_errors=True)
