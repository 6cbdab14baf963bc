"""Which drafter to serve. A drafter counts as faster only if it wins every pair of runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cluster.bench.figures import Spread


@dataclass
class Score:
    name: str
    speculation: dict[str, object] | None
    """The `speculation` section that selects this drafter in a fleet file."""
    present: bool = False
    acceptance: dict[str, list[float]] = field(default_factory=dict)
    """By workload and position: the share of drafts that were accepted up to there."""
    tokens_per_s: float | None = None
    ratio: Spread | None = None
    """Its speed divided by the present setup's, for each pair of runs."""

    @property
    def beats_present(self) -> bool:
        return self.ratio is not None and self.ratio.low > 1

    @property
    def verdict(self) -> str | None:
        if self.present:
            return "the present setup"
        if self.ratio is None:
            return None
        if self.beats_present:
            return "faster"
        return "slower" if self.ratio.high < 1 else "not shown to be faster"


def recommended(scores: Sequence[Score]) -> Score | None:
    """None if no speeds were compared."""
    if not any(score.ratio for score in scores):
        return None
    winners = [(score.ratio.median, score) for score in scores if score.ratio and score.beats_present]
    return max(winners, key=lambda each: each[0])[1] if winners else next(s for s in scores if s.present)
