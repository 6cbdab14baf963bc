"""`specfleet plan`: the best layout for a load, and the runners-up."""

from dataclasses import dataclass
from pathlib import Path

from autoscale.simulation.engine import Lengths
from autoscale.simulation.latency import GOAL
from autoscale.simulation.planner import Candidate, Layout, ranked
from cluster.simulate.engines import device_name, estimated, layouts_of
from cluster.simulate.limits import estimate_problems, setups_of
from cluster.simulate.simulation import ANSWER_TOKENS, PROMPT_TOKENS
from cluster.traces.reading import load_traces
from configs.errors import UserError
from configs.schema.fleet import Model
from configs.schema.policy import MAX_REPLICAS, Policy

PEAK_S = 300


@dataclass(frozen=True)
class LayoutRanking:
    simulated: bool
    model: str
    accelerator: str
    requests_per_s: float
    lengths: Lengths
    first_token_ms: float
    per_token_ms: float
    best: Layout
    runners_up: list[Layout]
    no_drafter: Layout | None
    """The best without speculation, if any meets the targets."""


def load_to_carry(
    model: Model, rate: float | None, file: Path | None, prompt_tokens: int | None, answer_tokens: int | None
) -> tuple[float, Lengths]:
    """The requests a second, and their mean lengths. Lengths that are given overrule a trace's."""
    usual = Lengths(PROMPT_TOKENS, ANSWER_TOKENS)
    if file and not rate:
        (trace,) = load_traces(file, [model.name])
        rate, usual = trace.peak_per_s(PEAK_S), trace.lengths or usual
    elif file or not rate:
        raise UserError("give the load with either --rate or --trace")
    if not rate:
        raise UserError(f"{file} holds no load")
    return float(f"{rate:.4g}") if file else rate, Lengths(
        prompt_tokens or usual.prompt, answer_tokens or usual.answer
    )


def plan(
    model: Model, policy: Policy, rate: float, lengths: Lengths, acceptance: float | None, runners_up: int
) -> LayoutRanking:
    device = device_name(model)
    if model.on_cpu:
        raise UserError(f"{model.name} runs on a CPU, and a plan counts GPUs; use `simulate --trace steady`")
    fitting = _candidates(model, lengths)
    layouts = ranked(fitting, policy, rate, acceptance)
    if not layouts:
        paces = [each.engine.pace(0, acceptance) for each in fitting]
        raise UserError(
            f"no layout of up to {MAX_REPLICAS:,} replicas "
            f"gives {GOAL:.0%} of {rate:g} requests a second a first token in "
            f"{policy.first_token_ms:g} ms and the rest in {policy.per_token_ms:g} ms each; "
            "a lone request's simulated means are at best "
            f"{1000 * min(pace.first_token_s(0) for pace in paces):.0f} and "
            f"{1000 * min(pace.alone_s for pace in paces):.1f} ms"
        )
    targets = policy.first_token_ms, policy.per_token_ms
    plain = next((each for each in layouts if not each.method), None)
    return LayoutRanking(
        True, model.name, device, rate, lengths, *targets, layouts[0], layouts[1 : 1 + runners_up], plain
    )


def _candidates(model: Model, lengths: Lengths) -> list[Candidate]:
    """The layouts that could serve such requests."""
    candidates, without_drafter = [], ""
    for setup in setups_of(list(layouts_of(model, lengths))):
        speculation = setup.model.speculation
        if problem := next(estimate_problems(setup, lengths), None):
            without_drafter = without_drafter if speculation else problem
        else:
            method, drafter = (speculation.method, speculation.drafter) if speculation else (None, None)
            candidates.append(Candidate(method, drafter, estimated(setup.model, lengths)))
    if not candidates:
        raise UserError(f"{model.name}, at any TP: {without_drafter}")
    return candidates
