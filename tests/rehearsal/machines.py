"""What a simulated GPU takes for a step, and how often its drafter is right, from the published sweeps.

A sweep gives the time of a step at each K for one batch size. A line through those times gives the cost of a
token and of drafting at all, and other batch sizes follow from that. `tests/autoscale/data` has the credit.
"""

import csv
import functools
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import linear_regression, mean

from configs.schema.fleet import Model
from configs.schema.methods import METHODS

SWEEPS = Path(__file__).parents[1] / "autoscale" / "data" / "amd-sweeps.csv"
METHOD_OF = {
    "Native MTP": "mtp",
    "Gemma 4 MTP": "gemma4_mtp",
    "EAGLE-3": "eagle3",
    "DFlash": "dflash",
    "DSpark": "dspark",
}
# A recipe without a sweep of its own borrows the nearest one.
BORROWED = {
    ("google/gemma-4-26B-A4B-it", "eagle3"): ("google/gemma-4-31B-it", "eagle3"),
    ("google/gemma-4-31B-it", "dspark"): ("google/gemma-4-31B-it", "dflash"),
    ("Qwen/Qwen3-8B", "dflash"): ("Qwen/Qwen3-8B", "dspark"),
    ("Qwen/Qwen3-8B", "peagle"): ("Qwen/Qwen3-8B", "dspark"),
    ("Qwen/Qwen3-30B-A3B", "dflash"): ("Qwen/Qwen3.6-35B-A3B", "dflash"),
    ("Qwen/Qwen3-32B", "draft_model"): ("google/gemma-4-31B-it", "eagle3"),
    ("Qwen/Qwen3.5-27B", "mtp"): ("Qwen/Qwen3.6-27B", "mtp"),
    ("Qwen/Qwen3.6-27B", "dflash"): ("Qwen/Qwen3.5-27B", "dflash"),
    ("moonshotai/Kimi-K2.5", "eagle3"): ("MiniMaxAI/MiniMax-M3-MXFP8", "eagle3"),
}

# Assumptions.
SWEPT_REQUESTS = 32  # The source does not state its concurrency.
HEAD_SHARE, BLOCK_SHARE = 0.03, 0.1  # What a token costs the drafter, over what it costs the target.
PASS_SHARE = 0.05  # A head's pass, over a plain step. At most half of what one more K costs.


@dataclass(frozen=True)
class Machine:
    empty_s: float
    token_s: float
    drafting_s: float
    """For any K above 0."""
    pass_s: float
    drafts_block: bool
    chances: list[dict[int, list[float]]]
    """For each workload and published K: each position's chance of acceptance, once it is reached."""

    def target_s(self, tokens):
        """Padding costs as much as real tokens do."""
        return self.empty_s + self.token_s * tokens

    def drafter_s(self, requests, tokens, k, block):
        """After a step of `tokens`. At K=0 a drafter still reads them. A block is `block` long at any K."""
        reading_s = HEAD_SHARE * self.token_s * tokens
        if self.drafts_block:
            return reading_s + bool(k) * (
                self.drafting_s + BLOCK_SHARE * self.token_s * requests * (block + 1)
            )
        rows_s = HEAD_SHARE * self.token_s * requests * max(k - 1, 0)
        return reading_s + bool(k) * self.drafting_s + max(k, 1) * self.pass_s + rows_s

    def acceptance(self, workload, block):
        """A longer block makes its early tokens worse. A head's tokens do not depend on K."""
        by_k = self.chances[workload % len(self.chances)]
        chances = by_k[min((k for k in by_k if k >= block and self.drafts_block), default=max(by_k))]
        return chances + chances[-1:] * block


def swept_pair(model: Model):
    pair = model.model, model.speculation.method
    return BORROWED.get(pair, pair)


@functools.cache
def sweeps():
    found = {}
    for row in csv.DictReader(SWEEPS.read_text().splitlines()):
        found.setdefault((row["target"], METHOD_OF[row["method"]]), []).append(row)
    return found


def published_steps(pair):
    """The time of a plain step, and each K with the time of its step over that."""
    rows = sweeps()[pair]
    ratios = [
        (
            int(row["k"]),
            float(row["mean_accepted_length"]) * float(row["baseline_tok_s"]) / float(row["tok_s"]),
        )
        for row in rows
    ]
    return mean(SWEPT_REQUESTS / float(row["baseline_tok_s"]) for row in rows), ratios


@functools.cache
def machine(pair):
    plain_s, ratios = published_steps(pair)
    slope, intercept = linear_regression(*zip(*ratios, strict=True))
    drafts_block = METHODS[pair[1]].drafts_block
    pass_s = 0.0 if drafts_block else min(PASS_SHARE, slope / 2) * plain_s
    shares = 1 + HEAD_SHARE + (BLOCK_SHARE if drafts_block else HEAD_SHARE)
    tokens_s = (slope * plain_s - pass_s) / shares
    drafting_s = (intercept - 1) * plain_s - drafts_block * (HEAD_SHARE + BLOCK_SHARE) * tokens_s
    chances = {}
    for row in sweeps()[pair]:
        survival = [1.0, *map(float, row["acceptance_by_position"].split())]
        conditional = [after / before if before else 0.0 for before, after in pairwise(survival)]
        chances.setdefault(row["workload"], {})[int(row["k"])] = conditional
    token_s = tokens_s / SWEPT_REQUESTS
    return Machine(
        plain_s - tokens_s, token_s, max(drafting_s, 0.0), pass_s, drafts_block, [*chances.values()]
    )
