"""The candidate plans at one load, and the throughput that each is expected to give."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from autoscale.speculation.acceptance import Acceptance
from autoscale.speculation.arrivals import Arrivals
from autoscale.speculation.cost import StepCost
from autoscale.speculation.graphs import Launch
from autoscale.speculation.kalman import Floats
from autoscale.speculation.marginal import verifying_cost
from autoscale.speculation.messages import Load
from autoscale.speculation.work import Work


class Option(NamedTuple):
    """K tokens for every request, or, if `trimmed`, only as many of them as pay for their verification."""

    k: int
    trimmed: bool = False


@dataclass(frozen=True)
class Forecast:
    """The arrays are aligned with `options`."""

    load: Load
    options: list[Option]
    seconds: Floats
    tokens_per_s: Floats
    covariance: Floats
    """The covariance of the logarithms of `tokens_per_s`."""
    worthwhile: Mapping[str, int]
    """The longest draft that is worth verifying, by request."""
    _capped: dict[int, Mapping[str, int]] = field(default_factory=dict, compare=False)

    def deviation(self, against: Option) -> Floats:
        """The standard deviation of each option's log throughput, relative to one of them."""
        base = self.options.index(against)
        variance = self.covariance.diagonal() + self.covariance[base, base] - 2 * self.covariance[base]
        deviation: Floats = np.sqrt(np.maximum(variance, 1e-12))
        return deviation

    def rate(self, option: Option) -> float:
        return self.tokens_per_s.item(self.options.index(option))

    def mean_tokens_per_s(self) -> Floats:
        """Averaged over all steps, including those that run as K=0 because a search found no draft."""
        found, tokens = self.load.found, self.tokens_per_s * self.seconds
        mean_tokens, mean_s = (found * each + (1 - found) * each[0] for each in (tokens, self.seconds))
        rates: Floats = mean_tokens / mean_s
        return rates

    def lengths(self, option: Option, load: Load) -> tuple[int, ...]:
        if not option.trimmed or load.requests is None:
            return (option.k,) * load.draftable
        if option.k not in self._capped:
            capped = {request: min(length, option.k) for request, length in self.worthwhile.items()}
            self._capped[option.k] = defaultdict(lambda: option.k, capped)
        lengths = itemgetter(*load.requests)(self._capped[option.k])  # Several times as fast as a loop.
        return lengths if isinstance(lengths, tuple) else (lengths,)


def forecast_options(
    load: Load,
    ks: list[int],
    acceptance: Acceptance,
    relative: Floats | None,
    cost: StepCost,
    arrivals: Arrivals,
) -> Forecast:
    """Predict each K in `ks`, which ascends from 0. The target's prefills are left out: K cannot change them.

    `relative` is each request's acceptance over the batch's. If given, trimmed plans are predicted too,
    unless drafts must be equal.
    """
    requests, drafted = load.expected, load.draftable + load.joining
    chances = acceptance.chances(ks)  # Like `accepted`, by option and position.
    accepted = drafted * chances.cumprod(axis=1) * np.greater.outer(ks, range(chances.shape[1]))
    options = [Option(k) for k in ks]
    works = [Work(requests, k, k, k * drafted, load.context_tokens) for k in ks]
    worthwhile: dict[str, int] = {}

    if relative is not None and load.requests is not None:
        usual = chances[-1]
        survival = np.minimum(relative[:, None] * usual, np.maximum(usual, 0.95)).cumprod(axis=1)
        accepted *= survival.mean(axis=0) / usual.cumprod()
        pays = survival > _threshold(works, requests + accepted.sum(axis=1), cost)
        worthwhile = dict(zip(load.requests, pays.sum(axis=1).tolist(), strict=True))
        takers = pays.sum(axis=0).tolist()
        rows = [row for row, k in enumerate(ks) if k and 0 < takers[k - 1] < load.draftable]
        rows = [] if load.equal_drafts else rows
        for k in (ks[row] for row in rows):
            options.append(Option(k, trimmed=True))
            works.append(Work(requests, k, k, sum(takers[:k]) + k * load.joining, load.context_tokens))
        kept = (survival * pays).sum(axis=0) / survival.sum(axis=0)
        kept += (1 - kept) * load.joining / drafted
        accepted = np.concatenate([accepted, accepted[rows] * kept])
        chances = np.concatenate([chances, chances[rows]])

    accepted *= load.delivered
    tokens = requests + accepted.sum(axis=1)
    seconds, covariance = cost.predict(works)
    if cost.graphs:
        seconds += _off_graph_s(works, tokens, seconds, cost, arrivals)
    seconds[1:] += tokens[1:] * load.reads_per_token * cost.read_s
    # A position's chance scales the tokens accepted there and at every later position.
    slopes = accepted[:, ::-1].cumsum(axis=1)[:, ::-1] / chances / tokens[:, None]
    covariance += acceptance.covariance([option.k for option in options], slopes)
    return Forecast(load, options, seconds, tokens / seconds, covariance, worthwhile)


def _off_graph_s(
    works: Sequence[Work], tokens: Floats, seconds: Floats, cost: StepCost, arrivals: Arrivals
) -> Floats:
    """What prefills add to the mean step beyond their own tokens. A slow host favours long drafts."""
    chances, means = np.transpose([arrivals.in_a_step(each) for each in tokens.tolist()])
    sizes = np.ceil(np.outer(arrivals.spread(), means))
    mixed = [
        work._replace(prefill_tokens=int(size))
        for row in sizes
        for work, size in zip(works, row, strict=True)
    ]
    # The host is a step ahead, unless the step before was outside full graphs too.
    is_ahead = [cost.graphs.host_runs_ahead and cost.launch(work)[0] is Launch.FULL for work in works]
    mixed_s, _ = cost.predict(mixed, ((1 - chances) * seconds * is_ahead).tolist() * len(sizes))
    beyond_s = mixed_s.reshape(sizes.shape) - seconds - sizes * cost.prefill_s
    extra_s: Floats = chances * np.maximum(beyond_s, 0.0).mean(axis=0)
    return extra_s


def _threshold(works: Sequence[Work], tokens: Floats, cost: StepCost) -> float:
    """The marginal cost of verifying a token, at the best K above 0."""
    rates = tokens / cost.predict(works)[0]
    return verifying_cost(cost, works[1 + int(rates[1:].argmax())], float(rates.max()))
