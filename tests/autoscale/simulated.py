"""Simulated engines. Their costs are made up, in the shapes that real engines have."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from autoscale.speculation import Controller, DrafterTraits, Load, Plan, Step

BLOCK = DrafterTraits(max_passes=1)
SCORED = DrafterTraits(scores_tokens=True)
REMOTE = DrafterTraits(max_passes=1, scores_tokens=True, is_remote=True)
SEARCH = DrafterTraits(max_passes=0)


@dataclass(frozen=True)
class Machine:
    verify_s: Callable[[int], float]
    """By tokens in the batch."""
    draft_s: Callable[[int, int], float]
    """By passes and requests."""
    noise: float
    stall_chance: float = 0.0
    drift: float = 0.0
    unequal_factor: float = 1.0
    catch_up_s: float = 0.0
    """For each token that a sleeping drafter missed."""
    lag: int = 0
    slow_steps: int = 2


def _token_drafter_s(passes: int, requests: int) -> float:
    return passes * (0.025 + 0.002 * requests)


def _stairs_s(tokens: int) -> float:
    return 0.008 + 0.0035 * math.ceil(tokens / 32)


ROUGH = {"noise": 0.15, "stall_chance": 0.01, "drift": 0.01}
MACHINES = {
    "cpu": Machine(lambda n: 0.1 + 0.012 * n, _token_drafter_s, **ROUGH),
    "cpu-knee": Machine(lambda n: 0.12 + 0.013 * max(n - 6, 0), _token_drafter_s, catch_up_s=0.001, **ROUGH),
    "gpu-stairs": Machine(_stairs_s, lambda k, n: k * (0.0008 + 0.00001 * n), 0.05, 0.002, lag=2),
    "gpu-block": Machine(_stairs_s, lambda k, n: 0.003 * (k > 0), 0.05, 0.002, unequal_factor=1.6, lag=2),
}


@dataclass
class Request:
    name: str
    chance: float
    """That a draft token is accepted, once reached."""
    remaining: int
    context: int = 100
    drafts: int = 0
    missed: int = 0


@dataclass
class Engine:
    """A closed loop of streams: a request that ends is replaced, and its successor is prefilled."""

    machine: Machine
    controller: Controller
    seed: int = 0
    plans: list[Plan] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._names = map(str, count())
        self._running: dict[int, Request] = {}
        self._unreported: deque[Step] = deque()
        self._slowness = 1.0

    def run(self, chances: Sequence[float], steps: int, trickle: float = 0.0) -> float:
        """Serve one stream for each chance, and return decoding throughput over the best fixed K's.

        Both are expectations over the very same batches, so neither luck nor noise is in the score.
        """
        self._running = {s: request for s, request in self._running.items() if s < len(chances)}
        tokens = seconds = 0.0
        batches: Counter[tuple[int, tuple[float, ...]]] = Counter()
        for _ in range(steps):
            decoding = list(self._running.values())
            prefill = self._random.randint(10, 80) if self._random.random() < trickle else 0
            for stream, chance in enumerate(chances):
                if stream not in self._running:
                    self._running[stream] = Request(next(self._names), chance, self._random.randint(50, 200))
                    prefill += self._random.randint(20, 120)
                self._running[stream].chance = chance
            tokens += sum(r.chance**position for r in decoding for position in range(r.drafts + 1))
            seconds += self._step(decoding, prefill)
            batches[len(chances), tuple(sorted(request.chance for request in decoding))] += 1
        return tokens / seconds / max(self._fixed(k, batches) for k in self.controller.choices)

    def _fixed(self, k: int, batches: Counter[tuple[int, tuple[float, ...]]]) -> float:
        tokens = seconds = 0.0
        for (streams, chances), steps in batches.items():
            tokens += steps * sum(chance**position for chance in chances for position in range(k + 1))
            verify_s = self.machine.verify_s(len(chances) * (k + 1)) if chances else 0.0
            seconds += steps * (verify_s + self.machine.draft_s(k, streams))
        return tokens / seconds

    def _step(self, decoding: list[Request], prefill: int) -> float:
        machine, running = self.machine, list(self._running.values())
        context = sum(request.context for request in running)
        backlog = sum(request.missed for request in running) if machine.catch_up_s else 0
        load = Load(len(running), 0, context, prefill, tuple(request.name for request in running), backlog)
        plan = self.controller.plan(load)
        self.plans.append(plan)

        verified = tuple(request.drafts for request in decoding)
        accepted = tuple(map(self._verify, decoding))
        tokens = len(decoding) + sum(verified)
        factor = machine.unequal_factor if len(set(verified)) > 1 and not prefill else 1.0
        decode_s = factor * machine.verify_s(tokens) * bool(decoding) + machine.draft_s(plan.k, len(running))
        for request, length in zip(running, plan.lengths, strict=True):
            request.drafts = length
            decode_s += machine.catch_up_s * request.missed * (plan.k > 0)
            request.missed = 0 if plan.k else request.missed + 1
        prefill_s = machine.verify_s(tokens + prefill) - machine.verify_s(tokens) * bool(decoding)

        names = tuple(request.name for request in decoding)
        self._unreported.append(
            Step(
                load,
                plan.k,
                verified,
                accepted,
                self._time(decode_s + prefill_s),
                names,
                caught_up_tokens=backlog * (plan.k > 0),
            )
        )
        if len(self._unreported) > machine.lag:
            self.controller.observe(self._unreported.popleft())
        for stream, request in list(self._running.items()):
            if request.remaining <= 0:
                self.controller.forget(self._running.pop(stream).name)
        return decode_s

    def _verify(self, request: Request) -> int:
        luck = self._random.random()
        accepted = sum(luck < request.chance ** (position + 1) for position in range(request.drafts))
        request.remaining -= accepted + 1
        request.context += accepted + 1
        return accepted

    def _time(self, seconds: float) -> float:
        machine = self.machine
        self._slowness *= self._random.lognormvariate(0, machine.drift)
        stalled = len(self.plans) <= machine.slow_steps or self._random.random() < machine.stall_chance
        return (
            seconds * self._slowness * self._random.lognormvariate(0, machine.noise) * (10 if stalled else 1)
        )
