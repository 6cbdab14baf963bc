"""A replica's part in learning. Nothing here is on a request's path, and no failure here stops one.

It keeps samples, starts a round when one is due, drafts with the weights that the history names, and rolls
back a drafter whose live acceptance has fallen.
"""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from filelock import Timeout

from autoscale.speculation.trial import FEWEST_DRAFTS, TRIAL_DRAFTS, Tally, has_fallen
from configs.schema.fleet import Model
from serve.learning.folder import LearningFolder, serving
from serve.learning.samples import SHORTEST_ANSWER, Exchange
from serve.protocol.reports import LearningState

LONGEST_EXCHANGE = 8192
SAMPLES_PER_TICK = 50
NEW_SAMPLES_FOR_A_ROUND = 500
TIDY_PERIOD_S = 60.0
SHOWN_ROUNDS = 20
_BASELINE_PARTS = 5


class Learner:
    def __init__(self, on_disk: Model, head: str, reload: Callable[[str], Awaitable[str | None]]) -> None:
        """`head` is the Ray cluster's address. `reload` gives the engine a drafter's folder."""
        assert on_disk.speculation
        assert on_disk.speculation.learn
        self._model, self._settings, self._head, self._reload = (
            on_disk,
            on_disk.speculation.learn,
            head,
            reload,
        )
        self._folder = LearningFolder.of(on_disk)
        self._unwritten: deque[Exchange] = deque(maxlen=SAMPLES_PER_TICK)
        self._round: subprocess.Popen[bytes] | None = None
        self._next_tidy_s = 0.0
        self._shunned: set[int] = set()  # Rolled back here, even if the history could not be written.
        self._marks = deque([Tally()], maxlen=_BASELINE_PARTS + 1)  # The engine's counts, now and then.
        self._baseline: Tally | None = None  # While a drafter is on trial: how the one before it did.
        self.state = LearningState()
        self.problem: str | None = None

    def keep(self, prompt: list[int], answer: list[int]) -> None:
        answer = answer[: max(LONGEST_EXCHANGE - len(prompt), 0)]
        if prompt and len(answer) >= SHORTEST_ANSWER:
            self._unwritten.append(Exchange(time.time(), prompt, answer))

    async def tick(self, counts: Tally) -> None:
        """Call it every few seconds, with the engine's counts since it started."""
        exchanges, self._unwritten = self._unwritten, deque(maxlen=SAMPLES_PER_TICK)
        problem = None
        for work in (
            asyncio.to_thread(self._keep_house, exchanges),
            self._judge(counts),
            self._follow_history(counts),
        ):
            try:
                await work
            except (OSError, msgspec.DecodeError) as error:
                problem = problem or f"{self._model.name} cannot learn in {self._settings.dir}: {error}"
        self.problem = problem

    async def start_round(self) -> None:
        await asyncio.to_thread(self._start_round)

    async def roll_back(self) -> None:
        if current := serving(await asyncio.to_thread(self._folder.rounds)):
            await asyncio.to_thread(self._folder.roll_back, current.number, "an operator rolled it back")

    def _keep_house(self, exchanges: deque[Exchange]) -> None:
        folder, settings = self._folder, self._settings
        folder.create()
        has_ended = self._round is not None and self._round.poll() is not None
        if has_ended or time.monotonic() > self._next_tidy_s:
            self._round, self._next_tidy_s = (
                None if has_ended else self._round,
                time.monotonic() + TIDY_PERIOD_S,
            )
            for each in folder.with_predecessors():
                each.samples.prune(time.time() - settings.keep_days * 86_400, settings.max_mib << 20)
                with contextlib.suppress(Timeout), each.lock("round"):
                    each.tidy()
            if self._is_due():
                self._start_round()
        for exchange in exchanges:
            folder.samples.add(exchange)

    def _is_due(self) -> bool:
        last_s = max((each.began_s for each in self._folder.rounds()), default=0.0)
        has_waited = 0 < self._settings.every_hours * 3600 < time.time() - last_s
        return has_waited and self._folder.samples.count(last_s) >= NEW_SAMPLES_FOR_A_ROUND

    def _start_round(self) -> None:
        """The model's settings may hold secrets, so they go through a pipe."""
        if self._round and self._round.poll() is None:
            return
        with (self._folder.root / "log.txt").open("wb") as log:
            command = [sys.executable, "-m", "cluster.learn", self._head, str(os.getpid())]
            self._round = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert self._round.stdin
        with self._round.stdin as pipe:
            pipe.write(self._model.model_dump_json(exclude_none=True).encode())

    async def _judge(self, counts: Tally) -> None:
        number, baseline, recent = self.state.round, self._baseline, counts.since(self._marks[0])
        if baseline is None:
            if counts.since(self._marks[-1]).drafted >= TRIAL_DRAFTS // _BASELINE_PARTS:
                self._marks.append(counts)
        elif has_fallen(baseline, recent):
            self._shunned.add(number)
            why = f"live acceptance fell from {baseline.share:.0%} to {recent.share:.0%}"
            await asyncio.to_thread(self._folder.roll_back, number, why)
        elif recent.drafted >= TRIAL_DRAFTS:
            self._baseline = None
            await asyncio.to_thread(self._folder.update, number, live=(baseline.share, recent.share))

    async def _follow_history(self, counts: Tally) -> None:
        rounds, samples = await asyncio.to_thread(
            lambda: (self._folder.rounds(), self._folder.samples.count())
        )
        self.state = LearningState(self.state.round, samples, rounds[-SHOWN_ROUNDS:], self.state.gain)
        usable = [each for each in rounds if each.number not in self._shunned]
        wanted = current.number if (current := serving(usable)) else 0
        if wanted != self.state.round:
            with contextlib.suppress(Timeout), self._folder.lock("swap"):  # One replica at a time.
                await self._swap(wanted, counts)
        gains = (
            each.held_out
            for each in rounds
            if each.outcome in ("promoted", "replaced") and each.number <= self.state.round
        )
        self.state = msgspec.structs.replace(
            self.state, gain=sum(after - before for before, after in filter(None, gains))
        )

    async def _swap(self, number: int, counts: Tally) -> None:
        folder = self._folder.drafter(number) if number else Path(self._model.checkpoints[-1])
        await asyncio.to_thread(_warm, folder)
        problem, recent = await self._reload(str(folder)), counts.since(self._marks[0])
        is_on_trial = number > self.state.round and recent.drafted >= FEWEST_DRAFTS
        self._baseline = recent if is_on_trial else None
        self._marks = deque([counts], maxlen=self._marks.maxlen)
        self.state = msgspec.structs.replace(self.state, round=number)
        if problem and number:
            self._shunned.add(number)
            await asyncio.to_thread(self._folder.roll_back, number, f"it could not be loaded: {problem}")


def _warm(folder: Path) -> None:
    """The engine pauses while it loads, so it should find the weights in the page cache."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha1")
