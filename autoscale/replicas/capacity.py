"""How many requests a second one replica can take within the latency targets, as things are now.

Time per token rises about in a line with the batch. A report gives two points on that line: a lone request,
and the present batch. The second is measured, so an error in the first fades as latency nears its aim.
"""

from copy import deepcopy

from autoscale.replicas.reports import LoadReport
from autoscale.speculation import Controller, Load
from configs.schema.policy import Policy

FULLEST = 0.9  # Of the largest batch. Arrivals are uneven, so a fuller one queues.
LEAST_SLOWDOWN = 1.25  # Where even a lone request misses the target, emptier replicas would not help.


def capacity_per_s(policy: Policy, report: LoadReport) -> float | None:
    """None while the replica has too little work to tell."""
    if not (report.running and report.per_token_s and report.answer_tokens):
        return None
    aim_s = _aim_s(policy, report)
    alone_s = min(report.alone_per_token_s or min(report.per_token_s, aim_s) / 3, 0.99 * report.per_token_s)
    slope_s = (report.per_token_s - alone_s) / report.running
    batch = (max(aim_s, LEAST_SLOWDOWN * alone_s) - alone_s) / slope_s
    if report.max_running:
        batch = min(batch, FULLEST * report.max_running)
    return batch / (alone_s + slope_s * batch) / report.answer_tokens


def misses_target(policy: Policy, report: LoadReport) -> bool:
    """Whether the mean is so near a target that the slower requests are beyond it."""
    return report.per_token_s > _per_token_aim_s(policy) or report.first_token_s > _first_token_aim_s(policy)


def alone_per_token_s(controller: Controller, context_tokens: int) -> float:
    """For `LoadReport`: what an engine's K controller predicts for one request, or 0 if it cannot yet."""
    state = controller.explain()
    k = state.best_k if state.pinned is None else state.pinned
    copy = deepcopy(controller)
    copy.pin(k)
    copy.plan(Load(decoding=1, waiting=0, context_tokens=context_tokens, prefill_tokens=0))
    tokens_per_s = copy.explain().tokens_per_s.get(k)
    return 1 / tokens_per_s if tokens_per_s else 0.0


def _aim_s(policy: Policy, report: LoadReport) -> float:
    """The time per token at which both targets hold. Short of a queue, first tokens slow down with it."""
    if report.waiting >= 1 or not report.first_token_s:
        return _per_token_aim_s(policy)
    return min(
        _per_token_aim_s(policy), report.per_token_s * _first_token_aim_s(policy) / report.first_token_s
    )


def _per_token_aim_s(policy: Policy) -> float:
    return policy.per_token_ms / 1000 * (1 - policy.latency_headroom)


def _first_token_aim_s(policy: Policy) -> float:
    """First tokens vary more, so they get the headroom twice."""
    return policy.first_token_ms / 1000 * (1 - policy.latency_headroom) ** 2
