"""The evidence that `specfleet verify` gathers, and the checks that pass or fail on it."""

import math
from dataclasses import dataclass, field

from configs.schema.fleet import Model

FALSE_ALARMS = 0.001  # The chance that luck alone fails a fleet which is as exact as plain vLLM.
MIN_FULL_GRAPH_SHARE = 0.9


@dataclass(frozen=True)
class Divergence:
    """A streamed token that is not the one which plain vLLM finds likeliest after the same tokens."""

    stream: int
    position: int
    ours: int
    theirs: int
    gap: float
    """Plain vLLM's logprob of its own choice, minus its logprob of the streamed token."""


@dataclass(frozen=True)
class Control:
    """Plain vLLM's own streams, put to the same test. It shows what rounding alone does."""

    tokens: int
    divergences: list[Divergence]


@dataclass(frozen=True)
class Agreement:
    """Between two sets of sampled streams with the same prompts and seeds."""

    streams: int
    differing: int
    tokens: int
    """Those compared: each stream's, up to its first difference."""


@dataclass(frozen=True)
class Speed:
    scenario: str
    our_tokens_per_s: float
    plain_tokens_per_s: float
    steps_by_launch: dict[str, int] = field(default_factory=dict)
    """The fleet's, as in `SpeculationState`."""
    steps_by_k: dict[int, int] = field(default_factory=dict)

    @property
    def full_graph_share(self) -> float:
        """Of the steps without a prefill."""
        decoding = sum(self.steps_by_launch.values()) - self.steps_by_launch.get("prefill", 0)
        return self.steps_by_launch.get("full", 0) / max(decoding, 1)


@dataclass(frozen=True)
class Drafting:
    steps_by_pinned_k: dict[int, int]
    """For each K that was pinned while streams ran, the steps that they then took at it."""
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class Evidence:
    runner: str
    streams: int
    tokens: int
    """A token that several streams have after the same text counts once."""
    divergences: list[Divergence]
    control: Control
    drafting: Drafting | None
    """None for a model without speculation."""
    speeds: list[Speed]
    sampled: Agreement
    """Of the fleet with plain vLLM."""
    sampled_control: Agreement
    """Of plain vLLM with itself at another batch size."""


@dataclass(frozen=True)
class CheckResult:
    name: str
    ok: bool
    detail: str


def tolerance_for(model: Model) -> float:
    """In bfloat16 a logit near 30 has steps of 1/8, and the batch's shape moves it by a few steps."""
    return 0.001 if model.engine.get("dtype") in ("float32", "float") else 0.5


def judge(evidence: Evidence, tolerance: float, min_speed: float) -> list[CheckResult]:
    checks = [_parity(evidence, tolerance), _sampled_parity(evidence.sampled, evidence.sampled_control)]
    if drafting := evidence.drafting:
        accepted = f"{drafting.accepted_tokens} of {drafting.drafted_tokens} drafted tokens were accepted"
        checks += [_k_changes(drafting), CheckResult("drafts", drafting.accepted_tokens > 0, accepted)]
    if any(speed.steps_by_launch.get(kind) for speed in evidence.speeds for kind in ("full", "piecewise")):
        checks.append(_graphs(evidence.speeds))
    return checks + [_speed(speed, min_speed) for speed in evidence.speeds]


def _parity(evidence: Evidence, tolerance: float) -> CheckResult:
    control = evidence.control
    if not (evidence.tokens and control.tokens):
        return CheckResult(
            "parity", False, f"{'plain vLLM' if evidence.tokens else 'the fleet'} gave no tokens"
        )
    share = evidence.tokens / (evidence.tokens + control.tokens)
    rates = (
        f"{_rate(len(evidence.divergences), evidence.tokens)} greedy tokens differ from plain vLLM's choice, "
        f"against {_rate(len(control.divergences), control.tokens)} of its own"
    )
    wide = [each for each in evidence.divergences if each.gap > tolerance]
    own_wide = sum(each.gap > tolerance for each in control.divergences)
    if wide and (not own_wide or _is_more_than_luck(len(wide), own_wide, share)):
        first = wide[0]
        detail = (
            f"{len(wide)} tokens differ by more than a near-tie ({tolerance:g}), against {own_wide} of plain "
            f"vLLM's own; at token {first.position} of stream {first.stream}, it chose {first.theirs}, "
            f"and our {first.ours} is {first.gap:.3g} lower in logprob"
        )
        return CheckResult("parity", False, detail)
    if _is_more_than_luck(len(evidence.divergences), len(control.divergences), share):
        return CheckResult("parity", False, f"{rates}, which is more than luck explains")
    if evidence.divergences:
        rates += f"; the widest logprob gap is {max(each.gap for each in evidence.divergences):.3g}"
    return CheckResult("parity", True, rates)


def _sampled_parity(ours: Agreement, control: Agreement) -> CheckResult:
    if not (ours.tokens and control.tokens):
        return CheckResult("sampled text", False, "there were no tokens to compare")
    detail = (
        f"{ours.differing} of {ours.streams} seeded answers differ from plain vLLM's, in "
        f"{_rate(ours.differing, ours.tokens)} tokens, against {_rate(control.differing, control.tokens)} "
        "of its own at another batch size"
    )
    share = ours.tokens / (ours.tokens + control.tokens)
    return CheckResult(
        "sampled text", not _is_more_than_luck(ours.differing, control.differing, share), detail
    )


def _rate(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.2%})"


def _is_more_than_luck(ours: int, theirs: int, share: float) -> bool:
    """A one-sided binomial test. At equal rates, each difference is ours with our `share` of the tokens."""
    total = ours + theirs

    def chance(count: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
        return math.exp(ways + count * math.log(share) + (total - count) * math.log(1 - share))

    return sum(map(chance, range(ours, total + 1))) < FALSE_ALARMS


def _k_changes(drafting: Drafting) -> CheckResult:
    pins = drafting.steps_by_pinned_k
    if missed := [str(k) for k, steps in pins.items() if not steps]:
        detail = f"no step ran at K = {', '.join(missed)}; if the answers were short, raise --max-tokens"
        return CheckResult("K changes", False, detail)
    return CheckResult("K changes", True, f"K went through {', '.join(map(str, pins))} while streams ran")


def _graphs(speeds: list[Speed]) -> CheckResult:
    """Only the best load must pass. A large batch outgrows vLLM's graphs, and unequal drafts may pay."""
    shares = "; ".join(f"{speed.full_graph_share:.0%} for {speed.scenario}" for speed in speeds)
    is_graphed = max(speed.full_graph_share for speed in speeds) >= MIN_FULL_GRAPH_SHARE
    return CheckResult("graphs", is_graphed, f"decoding steps in full graphs: {shares}")


def _speed(speed: Speed, min_speed: float) -> CheckResult:
    ratio = speed.our_tokens_per_s / speed.plain_tokens_per_s
    detail = (
        f"{speed.our_tokens_per_s:.1f} tokens/s against {speed.plain_tokens_per_s:.1f}, "
        f"a ratio of {ratio:.2f} (at least {min_speed:g} passes)"
    )
    return CheckResult(f"speed, {speed.scenario}", ratio >= min_speed, detail)
