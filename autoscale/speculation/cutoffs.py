"""Applies the rule of `marginal.py` to each kind of drafter, at the load of one forecast."""

import math

import numpy as np

from autoscale.lookup.offers import LookupPrices
from autoscale.speculation.cost import StepCost
from autoscale.speculation.forecast import Forecast, Option
from autoscale.speculation.graphs import Launch
from autoscale.speculation.marginal import Calibration, MarginalCosts, verifying_cost
from autoscale.speculation.work import Work

GRAPH_WORTH = 0.05  # If a step outside its full graph takes less than this longer, drafts may be unequal.
LONGEST_WAIT_S = 2.0
# A drafter does better than usual on text that repeats. If it scores its tokens, a repeat can still replace
# its draft afterwards, so it is left out beforehand only for a repeat worth this many of its usual drafts.
SCORED_MARGIN = 2


def keeps_equal(forecast: Forecast, best: Option, cost: StepCost) -> bool:
    """Whether drafts must stay equal, because the engine needs that or a full graph is worth more."""
    load = forecast.load
    if load.equal_drafts or best.trimmed or not best.k:
        return load.equal_drafts
    equal = Work(load.expected, best.k, best.k, best.k * load.expected, load.context_tokens)
    unequal = equal._replace(draft_tokens=equal.draft_tokens - 1)
    if load.expected == 1 or cost.launch(equal)[0] != Launch.FULL or cost.launch(unequal)[0] == Launch.FULL:
        return False
    (equal_s, unequal_s), _ = cost.predict([equal, unequal])
    return bool(unequal_s > (1 + GRAPH_WORTH) * equal_s)


def marginal_costs(
    forecast: Forecast, best: Option, max_k: int, cost: StepCost, calibration: Calibration
) -> MarginalCosts:
    """For a drafter that scores its tokens."""
    load, rate = forecast.load, forecast.rate(best)
    # The slope over a range of lengths, so that one K's own correction does not sway it.
    k = max(min(2 * best.k, max_k), min(max_k, 3), 1)
    verifying = verifying_cost(cost, Work(load.expected, k, k, k * load.expected, load.context_tokens), rate)
    pass_s, row_s = cost.pass_s
    chances = tuple(calibration.chances)
    return MarginalCosts(chances, verifying, rate * row_s, rate * pass_s, rate, calibration.overall)


def longest_wait_s(forecast: Forecast, option: Option, is_pinned: bool, cost: StepCost) -> float:
    """For a remote drafter: the time that its drafts should save."""
    load, plain_s, k = forecast.load, forecast.seconds.item(0), option.k
    if is_pinned:  # The operator asked for K tokens, so allow twice the most that they could save.
        saved_s = 2 * (k + 1) * plain_s
    else:
        tokens = forecast.rate(option) * forecast.seconds.item(forecast.options.index(option))
        (verifying_s,), _ = cost.predict([Work(load.expected, 0, k, k * load.expected, load.context_tokens)])
        saved_s = tokens / load.expected * plain_s - float(verifying_s)
    # Wait at least half a step, so that a probe can show that a slow pool has recovered.
    return min(max(saved_s, plain_s / 2), LONGEST_WAIT_S)


def lookup_prices(
    forecast: Forecast, best: Option, max_k: int, cost: StepCost, is_equal: bool, scores_tokens: bool
) -> LookupPrices:
    """For drafts that are copied. They need no pass of the drafter's."""
    load, rate = forecast.load, forecast.rate(best)
    requests, copying = load.expected, max(1, load.lookups)
    if is_equal and best.k and requests > 1:  # A copy takes over the drafter's length, so it costs no more.
        drafters = rate * forecast.seconds.item(forecast.options.index(best)) / requests - 1
        return LookupPrices((0.0, *[math.inf] * (best.k - 1), 0.0), drafters, drafters)
    lengths = range(load.longest_lookup + 1)
    works = [Work(requests, 0, min(n, max_k), n * copying, load.context_tokens) for n in lengths]
    seconds, _ = cost.predict(works)
    costs = rate * np.maximum(seconds - seconds[0], 0) / copying
    drafters = max((rate * seconds.item(0) - requests) / (load.draftable + load.joining), 0.0)
    reading = rate * cost.catch_up_s(works[0], load.backlog_tokens) / max(load.backlog_tokens, 1)
    return LookupPrices(
        tuple(costs.tolist()), drafters, drafters * (SCORED_MARGIN if scores_tokens else 1), reading
    )
