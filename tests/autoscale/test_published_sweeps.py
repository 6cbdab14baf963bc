"""The controller on engines rebuilt from published sweeps of K on MI300X and MI355X.

The figures are from "Exploring Speculative Decoding in vLLM on AMD GPUs", by AMD and Embedded LLM.
"""

import csv
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

import pytest

from autoscale.speculation import Controller, Load, Step

FIGURES = Path(__file__).parent / "data" / "amd-sweeps.csv"
REQUESTS = 32  # The source gives no concurrency. Scores are ratios, so this only sets how fast it can learn.
LOAD = Load(decoding=REQUESTS, waiting=0, context_tokens=512 * REQUESTS, prefill_tokens=0)
TIMING_NOISE = 0.05


@dataclass
class Sweep:
    """One target, drafter and workload. Both tables are by K."""

    tokens_per_s: dict[int, float] = field(default_factory=dict)
    acceptance: dict[int, list[float]] = field(default_factory=dict)

    def step_s(self, k: int) -> float:
        return REQUESTS * (1 + sum(self.acceptance[k])) / self.tokens_per_s[k]

    def replay(self, controller: Controller, steps: int, rng: random.Random) -> float:
        """The controller's throughput over the best K's, with its learning and probing counted."""
        tokens, elapsed_s, previous_k = 0, 0.0, 0
        for _ in range(steps):
            # A step verifies the drafts of the one before and makes its own, so it costs half of each K.
            k = controller.choose(LOAD)
            true_s = (self.step_s(previous_k) + self.step_s(k)) / 2
            draws = [rng.random() for _ in range(REQUESTS)]
            accepted = tuple(sum(draw < share for share in self.acceptance[previous_k]) for draw in draws)
            measured_s = true_s * rng.lognormvariate(0, TIMING_NOISE)
            controller.observe(Step(LOAD, k, (previous_k,) * REQUESTS, accepted, measured_s))
            tokens, elapsed_s, previous_k = tokens + REQUESTS + sum(accepted), elapsed_s + true_s, k
        return tokens / elapsed_s / max(self.tokens_per_s.values())


def sweeps_by_pair() -> list[list[Sweep]]:
    """For each target and drafter, a sweep for each workload."""
    pairs: dict[tuple[str, str], dict[str, Sweep]] = {}
    for row in csv.DictReader(FIGURES.read_text().splitlines()):
        workloads = pairs.setdefault((row["target"], row["method"]), {})
        sweep, k = workloads.setdefault(row["workload"], Sweep()), int(row["k"])
        sweep.tokens_per_s |= {0: float(row["baseline_tok_s"]), k: float(row["tok_s"])}
        sweep.acceptance |= {0: [], k: [float(share) for share in row["acceptance_by_position"].split()]}
    return [list(workloads.values()) for workloads in pairs.values()]


def replay_all(steps: int = 2000, seed: int = 0) -> Iterator[float]:
    """Each pair gets one cold controller, which is not told when the workload changes."""
    rng = random.Random(seed)
    for sweeps in sweeps_by_pair():
        controller = Controller(k for k in sweeps[0].acceptance if all(k in s.acceptance for s in sweeps))
        for sweep in sweeps:
            yield sweep.replay(controller, steps, rng)


def test_it_comes_close_to_the_best_k_of_every_published_sweep(capsys: pytest.CaptureFixture[str]) -> None:
    scores = list(replay_all())
    with capsys.disabled():
        print(f"\nReplay of {len(scores)} published sweeps: mean {mean(scores):.3f}, worst {min(scores):.3f}")
    assert len(scores) == 60
    assert mean(scores) >= 0.99
    assert min(scores) >= 0.96
