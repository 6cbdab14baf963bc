"""How long a step takes: a model of any engine, fitted online by an extended Kalman filter.

    log seconds = pace + log(1 + sum of weight * amount of work) + corrections

The sum lets what is learned at one batch size and K predict all others. The corrections, by token count, by K
and for unequal lengths, capture what is not linear, such as padding to a graph's size. The pace is the log
time of an empty step, and follows a machine whose speed drifts.

Outside full graphs the host may take longer to launch a step than the device to run it, and then its time
counts instead. That time is nearly fixed, so it is learned as one number for each kind of `Launch`.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, combinations, repeat
from operator import mul
from statistics import median

import numpy as np

from autoscale.speculation.graphs import Graphs, Launch, slower_of
from autoscale.speculation.kalman import Floats, KalmanState
from autoscale.speculation.work import Timing, Work

# The prior cost of each kind of work, as a share of an empty step's. Real engines differ widely from it.
PRIOR_WEIGHTS = (0.02, 0.03, 0.003, 1e-5, 0.12, 0.003, 0.06, 0.04, 0.003, 0.12, 0.008)
WEIGHT_SPREAD = 1.3  # Like every spread here, a standard deviation of a logarithm.
SMOOTH_SPREAD, STAIR_SPREAD = 0.15, 0.05  # By token count: smooth, and from knot to knot.
DRAFTING_SPREAD = 0.08  # Shared by every K above 0.
TREND_SPREAD, K_SPREAD = 0.025, 0.03  # From one K to the next, and for each alone.
UNEQUAL_SPREAD = 0.15  # A batch of unequal lengths may get slower kernels.
PROFILE_NOISE, PROFILE_ROUNDS, PROFILE_STEP = 0.08, 40, 0.25
PROFILE_VARIANCE = 0.02  # The share of the prior's that a profile leaves, since its texts are made up.
KNOTS, KNOTS_PER_DOUBLING = 27, 2
WEIGHT_MEMORY_STEPS, CORRECTION_MEMORY_STEPS = 200_000, 6000
CHANGE_AGE_STEPS = 2000  # When costs change suddenly, the estimates are aged by this much.
WARM_UP_STEPS = 3
MAX_ERROR = 4.0  # In log seconds. It keeps a jump of the clock from ruining the fit.
AGE_EVERY_STEPS = 32
REQUESTS_PER_SKIP, MOST_SKIPPED = 64, 4  # A large batch's times vary less than its requests' acceptance.

# Where each number is in the state. Corrections by passes, then by longest draft, come last.
PACE, PREFILL, TOKENS, PASSES, ROWS, CAUGHT_UP, BEYOND_KNEE = 0, 1, 2, 5, 6, 9, 11
WEIGHTS = slice(PREFILL, PREFILL + len(PRIOR_WEIGHTS))
HOST = WEIGHTS.stop
UNEQUAL = HOST + Launch.FULL
BY_TOKENS = UNEQUAL + 1
BY_PASSES = BY_TOKENS + KNOTS


class StepCost:
    def __init__(
        self, max_k: int, max_passes: int, graphs: Graphs | None = None, blocks: Sequence[int] = ()
    ) -> None:
        """`max_passes` and `blocks` are as in `DrafterTraits`."""
        self.graphs = graphs or Graphs()
        self._max_passes = max_passes
        self._passes_at = [
            next((length for length in (0, *blocks) if length >= k), min(k, max_passes))
            for k in range(max_k + 1)
        ]
        self._by_longest = BY_PASSES + max_k + 1
        size = self._by_longest + max_k + 1
        self._drafting = np.zeros((size, size))  # The pattern of a change that all K above 0 share.
        for zero in BY_PASSES, self._by_longest:
            above = slice(zero + 1, zero + 1 + max_k)
            self._drafting[above, above] = 1
        self.state = _prior(self._drafting)
        self.noise = 0.12
        self._steps = 0
        self._bias = self._lead_s = 0.0
        self._recent_errors: deque[float] = deque([0.0], maxlen=3)
        self._recent_ks: deque[int] = deque(maxlen=5)

    @property
    def ready(self) -> bool:
        return self._steps >= WARM_UP_STEPS

    @property
    def _steady(self) -> bool:
        return self._recent_ks.count(self._recent_ks[-1]) == self._recent_ks.maxlen

    def passes_at(self, k: int) -> int:
        """`Work.passes` at this K."""
        return self._passes_at[min(k, len(self._passes_at) - 1)]

    def predict(self, works: Sequence[Work], leads_s: Iterable[float] | None = None) -> tuple[Floats, Floats]:
        """Each work's seconds, and the covariance of their logarithms. For a lead, see `_next_lead_s`."""
        logs, slopes = self._linearise(works, leads_s)
        return np.exp(logs), self.state.covariance_of(slopes)

    def launch(self, work: Work) -> tuple[Launch, int]:
        """How the step is launched, and its padding. An engine without graphs has none to fall out of."""
        if not self.graphs:
            return Launch.FULL, 0
        tokens, k = work.requests + work.draft_tokens + work.prefill_tokens, work.longest
        launch, padded = self.graphs.dispatch(tokens, k if work.is_equal else None, work.prefill_tokens > 0)
        return launch, padded - tokens

    @property
    def prefill_s(self) -> float:
        """What it takes the device to prefill one more token."""
        return math.exp(self.state.mean[PACE] + self.state.mean[PREFILL])

    @property
    def read_s(self) -> float:
        """What it takes the drafter to read one more token."""
        return math.exp(self.state.mean[PACE] + self.state.mean[CAUGHT_UP])

    @property
    def pass_s(self) -> tuple[float, float]:
        """What one more draft pass takes: in itself, and for each request in it."""
        mean = self.state.mean
        return math.exp(mean[PACE] + mean[PASSES]), math.exp(mean[PACE] + mean[ROWS])

    def catch_up_s(self, asleep: Work, backlog_tokens: int) -> float:
        """How much longer this step would take if the drafter read its backlog in it."""
        if not backlog_tokens:
            return 0.0
        (before, after), _ = self._linearise([asleep, asleep._replace(caught_up_tokens=backlog_tokens)])
        return math.exp(after) - math.exp(before)

    def calibrate(self, timings: Sequence[Timing]) -> None:
        """Start afresh from a profile's steps, in their order. Unlike `record`, it fits them all at once."""
        # A fit cannot find the host's time from far above or below it, so try both ends.
        slow = [each.seconds for each in timings if self.launch(each.work)[0] != Launch.FULL]
        fits = [self._fit_all(timings, host_s) for host_s in ([min(slow), median(slow)] if slow else [1.0])]
        self.state, errors = min(fits, key=lambda fit: float(np.log1p((fit[1] / PROFILE_NOISE) ** 2).sum()))
        self.state.covariance += PROFILE_VARIANCE * _prior(self._drafting).covariance
        self._steps = WARM_UP_STEPS
        self.noise = min(max(1.5 * float(np.median(abs(errors))), PROFILE_NOISE / 2), 0.5)

    def record(self, work: Work, seconds: float, drafting_seconds: float = 0.0) -> None:
        """`drafting_seconds` is the drafter's part of `seconds`, where that is known."""
        self._steps += 1
        lead_s, self._lead_s = self._lead_s, self._next_lead_s(self._lead_s, Timing(work, seconds))
        self._recent_ks.append(work.passes)
        if self._steps % AGE_EVERY_STEPS == 0:
            self.state.age(AGE_EVERY_STEPS)
        if self._steady and self._steps % max(min(work.requests // REQUESTS_PER_SKIP, MOST_SKIPPED), 1):
            return
        logs, slopes = self._linearise([work], [lead_s])
        error = math.log(seconds) - logs[0]
        if self._steps <= WARM_UP_STEPS:
            # First steps are often many times too slow, and never too fast.
            self.state.mean[PACE] += error if self._steps == 1 else min(error, 0.0)
        else:
            self._fit(work, slopes[0], _bounded(error))
            if 0 < drafting_seconds < seconds:
                self._fit_target_alone(work, seconds - drafting_seconds)

    def _fit_all(self, timings: Sequence[Timing], host_s: float) -> tuple[KalmanState, Floats]:
        """Gauss-Newton in short steps, from a guess at the host's time. Returns the errors too."""
        works, measured = [each.work for each in timings], np.log([each.seconds for each in timings])
        prior, self.state = _prior(self._drafting), _prior(self._drafting)
        prior.mean[PACE] = self.state.mean[PACE] = np.median(measured - self._linearise(works)[0])
        self.state.mean[HOST:UNEQUAL] += math.log(host_s) - prior.mean[PACE]
        for _ in range(PROFILE_ROUNDS):
            mean = self.state.mean
            logs, slopes = self._linearise(works, list(accumulate(timings, self._next_lead_s, initial=0.0)))
            errors, variances = measured - logs, PROFILE_NOISE**2 + (slopes[:, PREFILL] / 2) ** 2
            noises = np.array(list(map(_heavy_tailed, variances, abs(errors))))
            self.state = KalmanState(prior.mean.copy(), prior.covariance, prior.memory_steps)
            self.state.update_many(slopes, errors + slopes @ (mean - prior.mean), noises)
            self.state.mean = mean + np.clip((self.state.mean - mean) / 2, -PROFILE_STEP, PROFILE_STEP)
        return self.state, errors

    def _next_lead_s(self, lead_s: float, step: Timing) -> float:
        """How early the host can start on the step after this one. So much of a slow launch costs nothing."""
        if not (self.graphs and self.graphs.host_runs_ahead):
            return 0.0
        launch, _ = self.launch(step.work)
        host_s = (
            0.0 if launch is Launch.FULL else math.exp(self.state.mean[PACE] + self.state.mean[HOST + launch])
        )
        return max(min(lead_s - host_s, 0.0) + step.seconds, 0.0)

    def _fit_target_alone(self, work: Work, target_seconds: float) -> None:
        """Fit the target's time alone too. The step is already counted in the noise and the bias."""
        (log,), (slope,) = self._linearise([work.without_drafting()])
        error = _bounded(math.log(target_seconds) - log)
        noise = self._variance(slope)
        self.state.update(slope, error, _heavy_tailed(noise, error))

    def _variance(self, slope: Floats) -> float:
        """The variance of a measurement. It grows with the prefill's share, which is harder to predict."""
        return self.noise**2 + (float(slope[PREFILL]) / 2) ** 2

    def _fit(self, work: Work, slope: Floats, error: float) -> None:
        self.state.covariance[PACE, PACE] += (self.noise / 10) ** 2  # Machines drift.
        noise = self._variance(slope)
        z_score = error / math.sqrt(self.state.variance_of(slope) + noise)
        capped = max(-3.0, min(z_score, 3.0))
        if not work.prefill_tokens:
            self.noise *= math.sqrt(1 + (capped**2 - 1) / min(self._steps + 8, 100))
            self.noise = min(max(self.noise, 0.02), 0.5)
        self._recent_errors.append(error)
        self._bias += (capped - self._bias) / 8
        # A slow step may be a stall. A run of them, or one far too fast, means that something has changed.
        change = 0.0
        if z_score < -4 or abs(self._bias) > 0.95:
            change = error if z_score < -4 else median(self._recent_errors)
            self._relearn(work, change**2)
        self.state.update(slope, error, _heavy_tailed(noise, error - change))

    def _relearn(self, work: Work, variance: float) -> None:
        """Widen the variance after a change, which may be in the machine, in drafting, or in this K alone."""
        self._bias = 0.0
        self.state.age(CHANGE_AGE_STEPS)
        covariance = self.state.covariance
        # A surprise that comes with a new K is more likely that K's doing than the machine's.
        covariance[PACE, PACE] += variance * (1.0 if self._steady else 0.25)
        variance = min(variance, 0.25)
        covariance += self._drafting * variance / 2
        if variance > K_SPREAD**2:
            covariance += np.diag(self._drafting.diagonal()) * K_SPREAD**2
        for index in BY_PASSES + work.passes, self._by_longest + work.longest:
            covariance[index, index] += variance / 8

    def _linearise(
        self, works: Sequence[Work], leads_s: Iterable[float] | None = None
    ) -> tuple[list[float], Floats]:
        """Each work's log seconds, and the gradient of that with respect to the state."""
        state = self.state.mean.tolist()
        weights = list(map(math.exp, state[WEIGHTS]))
        logs, slopes = [], np.zeros((len(works), len(state)))
        for work, slope, lead_s in zip(works, slopes, leads_s or repeat(0.0), strict=False):
            if work.passes != (passes := self.passes_at(work.passes)):
                work = work._replace(passes=passes)
            launch, padding = self.launch(work)
            parts = list(map(mul, weights, work.amounts(1 / weights[0], padding, self._max_passes)))
            total = 1 + sum(parts)
            slope[WEIGHTS] = [part / total for part in parts]
            place = min(
                KNOTS_PER_DOUBLING * math.log2(work.requests + work.draft_tokens + padding), KNOTS - 1.001
            )
            knot, past = BY_TOKENS + int(place), place % 1
            decode = 1 - parts[0] / total
            log = math.log(total)
            for index, share in (
                (PACE, 1.0),
                (UNEQUAL, 0.0 if work.is_equal else decode),
                (knot, decode * (1 - past)),
                (knot + 1, decode * past),
                (BY_PASSES + work.passes, decode),
                (self._by_longest + work.longest, decode),
            ):
                slope[index] = share
                log += share * state[index]
            if launch is not Launch.FULL:
                host_s = math.exp(state[PACE] + state[HOST + launch])
                seconds, by_device, by_host = slower_of(math.exp(log), host_s, lead_s)
                slope *= by_device
                slope[[PACE, HOST + launch]] += by_host
                log = math.log(seconds)
            logs.append(log)
        return logs, slopes


def _bounded(error: float) -> float:
    return max(-MAX_ERROR, min(error, MAX_ERROR))


def _heavy_tailed(variance: float, error: float) -> float:
    """Treat a very slow step as a noisy measurement, so that a stall barely moves the fit."""
    return variance + max(error - 2.5 * math.sqrt(variance), 0.0) ** 2


def _prior(drafting: Floats) -> KalmanState:
    size = len(drafting)
    mean, spreads = np.zeros(size), np.full(size, K_SPREAD)
    mean[WEIGHTS] = np.log(PRIOR_WEIGHTS)
    spreads[:UNEQUAL] = WEIGHT_SPREAD
    spreads[UNEQUAL] = UNEQUAL_SPREAD
    spreads[BY_TOKENS:BY_PASSES] = STAIR_SPREAD
    covariance = np.diag(spreads**2)
    index = np.arange(size)
    k = (index - BY_PASSES) % ((size - BY_PASSES) // 2)
    covariance += drafting * (DRAFTING_SPREAD**2 + TREND_SPREAD**2 * np.minimum.outer(k, k))
    # One model computes both, so what prefills cost hints at what verifying does.
    for one, other in combinations((PREFILL, TOKENS, BEYOND_KNEE), 2):
        covariance[one, other] = covariance[other, one] = 0.7 * WEIGHT_SPREAD**2
    mean[eager := HOST + Launch.EAGER] = math.log(2)  # Piecewise graphs spare the host about half.
    covariance[HOST, eager] = covariance[eager, HOST] = 0.9 * WEIGHT_SPREAD**2
    doublings = np.subtract.outer(range(KNOTS), range(KNOTS)) / KNOTS_PER_DOUBLING
    covariance[BY_TOKENS:BY_PASSES, BY_TOKENS:BY_PASSES] += SMOOTH_SPREAD**2 * np.exp(-((doublings / 2) ** 2))
    memory = np.where(index < UNEQUAL, WEIGHT_MEMORY_STEPS, CORRECTION_MEMORY_STEPS)
    return KalmanState(mean, covariance, memory)
