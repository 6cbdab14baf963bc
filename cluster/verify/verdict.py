"""From what was seen to pass or fail."""

from dataclasses import dataclass

from configs.fleet import Model


@dataclass(frozen=True)
class Divergence:
    """A token of ours that plain vLLM, after the same tokens, did not choose."""

    stream: int
    position: int
    ours: int
    theirs: int
    gap: float | None
    """In plain vLLM's logprobs, from its choice down to ours. None if ours is not among its likeliest."""

    def is_near_tie(self, tolerance: float) -> bool:
        return self.gap is not None and self.gap <= tolerance


@dataclass(frozen=True)
class Speed:
    scenario: str
    our_tokens_per_s: float
    plain_tokens_per_s: float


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
    divergences: list[Divergence]
    drafting: Drafting | None
    """None for a model without speculation."""
    speeds: list[Speed]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def tolerance_for(model: Model) -> float:
    """bfloat16 holds a logit near 30 to an eighth, and the shape of a batch moves it by a few such steps."""
    return 0.001 if model.engine.get("dtype") in ("float32", "float") else 0.5


def judge(evidence: Evidence, tolerance: float, min_speed: float) -> list[Check]:
    checks = [_parity(evidence, tolerance)]
    if drafting := evidence.drafting:
        accepted = f"{drafting.accepted_tokens} of {drafting.drafted_tokens} drafted tokens were accepted"
        checks += [_k_changes(drafting), Check("drafts", drafting.accepted_tokens > 0, accepted)]
    return checks + [_speed(speed, min_speed) for speed in evidence.speeds]


def _parity(evidence: Evidence, tolerance: float) -> Check:
    wrong = [each for each in evidence.divergences if not each.is_near_tie(tolerance)]
    if wrong:
        first = wrong[0]
        gap = "is not among its likeliest" if first.gap is None else f"is {first.gap:.3g} lower in logprob"
        detail = (
            f"{len(wrong)} of {evidence.streams} streams differ by more than a near-tie ({tolerance:g}); "
            f"at token {first.position} of stream {first.stream}, plain vLLM chose {first.theirs}, "
            f"and our {first.ours} {gap}"
        )
        return Check("parity", False, detail)
    detail = f"{evidence.tokens} greedy tokens in {evidence.streams} streams are plain vLLM's"
    if gaps := [each.gap or 0 for each in evidence.divergences]:
        detail += f", but for {len(gaps)} near-ties (widest logprob gap {max(gaps):.3g})"
    return Check("parity", evidence.tokens > 0, detail)


def _k_changes(drafting: Drafting) -> Check:
    pins = drafting.steps_by_pinned_k
    if missed := [str(k) for k, steps in pins.items() if not steps]:
        detail = f"no step ran at K = {', '.join(missed)}; if the answers were short, raise --max-tokens"
        return Check("K changes", False, detail)
    return Check("K changes", True, f"K went through {', '.join(map(str, pins))} while streams ran")


def _speed(speed: Speed, min_speed: float) -> Check:
    ratio = speed.our_tokens_per_s / speed.plain_tokens_per_s
    detail = (
        f"{speed.our_tokens_per_s:.1f} tokens/s against {speed.plain_tokens_per_s:.1f}, "
        f"a ratio of {ratio:.2f} (at least {min_speed:g} passes)"
    )
    return Check(f"speed, {speed.scenario}", ratio >= min_speed, detail)
