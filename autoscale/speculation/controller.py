"""Chooses, every step, the plan with the most expected tokens a second.

`observe` learns what drafts gain (`history.py`) and what steps cost (`cost.py`). Every few steps, `_review`
forecasts each K from those, chooses one, and may probe another. `plan` hands out the result.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from autoscale.speculation import cutoffs
from autoscale.speculation.acceptance import TEST_DRAFTS, Acceptance
from autoscale.speculation.arrivals import Arrivals
from autoscale.speculation.cost import StepCost
from autoscale.speculation.forecast import Forecast, Option, forecast_options
from autoscale.speculation.gain import GainMeter
from autoscale.speculation.graphs import Graphs
from autoscale.speculation.history import MAX_PENDING_STEPS, DraftHistory
from autoscale.speculation.marginal import MarginalCosts
from autoscale.speculation.messages import (
    NO_LOOKUP,
    DrafterTraits,
    Explanation,
    Knowledge,
    Load,
    Plan,
    Reason,
    Step,
)
from autoscale.speculation.probing import HORIZON_STEPS, Prober
from autoscale.speculation.work import Timing, Work

LONGEST_DRAFT = 64
MARGIN, DEVIATIONS = 0.005, 0.2  # To replace the current plan, another must win by the sum of both.
REQUESTS_PER_SKIP = 8  # A larger batch changes more slowly and costs more to review, so it waits longer.
REQUESTS_PER_SAMPLE = 64  # At a steady K a large batch repeats itself, so a sample of its steps is enough.
STEADY_STEPS, MOST_SKIPPED = 5, 4

_IDLE = Plan(0, (), Reason.IDLE)


class Controller:
    """Learns acceptance and step cost from `observe`, and answers `plan`. It has no clock and does no I/O."""

    def __init__(
        self,
        choices: Iterable[int] = (0, 1, 2, 3, 5, 7),
        seed: int = 0,
        traits: DrafterTraits | None = None,
        graphs: Graphs | None = None,
    ) -> None:
        self.choices = tuple(sorted(set(choices)))
        if not self.choices or self.choices[0] < 0 or self.choices[-1] > LONGEST_DRAFT:
            raise ValueError(f"choices must be lengths from 0 to {LONGEST_DRAFT}, not {self.choices}")
        self._max_k = self.choices[-1]
        self._traits = traits or DrafterTraits()
        max_passes = self._max_k if self._traits.max_passes is None else self._traits.max_passes
        self._pinned: int | None = None
        self._last = _IDLE

        self._history = DraftHistory(self._max_k, self._traits.blocks)
        self._acceptance = self._history.base  # Or that of the adapter which most of the batch uses.
        self._cost = StepCost(self._max_k, max_passes, graphs, self._traits.blocks)
        self._gain = GainMeter()
        self._arrivals = Arrivals()
        self._prober = Prober(seed)
        self._steady_passes = self._steady_steps = 0
        self._test_steps = TEST_DRAFTS  # Ends the test for a useless drafter even if no draft arrives.

        # What the last review decided.
        self._forecast: Forecast | None = None
        self._steps_to_review = 0
        self._best = Option(0)
        self._probe: list[Option] = []  # One entry for each step that is left of it.
        self._lookup = NO_LOOKUP
        self._costs: MarginalCosts | None = None
        self._wait_s = 0.0
        self._keeps_equal = False

    def plan(self, load: Load) -> Plan:
        self._last = self._plan(load) if load.draftable else _IDLE
        return self._last

    def choose(self, load: Load) -> int:
        return self.plan(load).k

    def observe(self, step: Step) -> None:
        work = self._work(step)
        accepted = sum(step.accepted)
        self._arrivals.record_step(work.requests + accepted, work.prefill_tokens)
        is_timed = 0 < step.seconds < math.inf
        if is_timed and self._cost.ready:
            self._gain.record(work, accepted, step.seconds)
        if not step.verified:
            return
        if not self._is_sampled(step):
            self._history.skip()
            return
        if is_timed:
            self._cost.record(work, step.seconds, step.drafting_seconds)
        if self._traits.scores_tokens:
            self._history.record_scored(step)
        else:
            self._history.record_verified(step)

    def calibrate(self, steps: Sequence[Step]) -> None:
        """Learn what steps cost from a profile. Its texts are made up, so its acceptance is ignored."""
        timings = []
        for step in (step for step in steps if step.verified and 0 < step.seconds < math.inf):
            work = self._work(step)
            self._gain.count_if_plain(work)
            timings.append(Timing(work, step.seconds))
            if 0 < step.drafting_seconds < step.seconds:
                timings.append(Timing(work.without_drafting(), step.seconds - step.drafting_seconds))
        if timings:
            self._cost.calibrate(timings)
            self._steps_to_review = 0

    def step_s(self, batch: int, k: int) -> float:
        """The predicted time of a decoding step with no context."""
        return float(self._cost.predict([Work(batch, k, k, batch * k, 0)])[0][0])

    def assign(self, request_id: str, adapter: str) -> None:
        """Say which LoRA adapter a new request uses."""
        self._history.assign(request_id, adapter)

    def forget(self, request_id: str) -> None:
        self._history.forget(request_id)
        self._arrivals.record_end()

    def pin(self, k: int | None) -> None:
        """Hold K at a value, or free it with None. Learning goes on."""
        if k is not None and not 0 <= k <= self._max_k:
            raise ValueError(f"K must be from 0 to {self._max_k}, not {k}")
        if k != self._pinned:
            self._gain.restart()
        self._pinned = k
        self._steps_to_review = 0

    def explain(self) -> Explanation:
        rates: dict[int, float] = {}
        if self._forecast is not None and self._cost.ready:
            for option, rate in zip(self._forecast.options, self._forecast.mean_tokens_per_s(), strict=True):
                if not option.trimmed or (option == self._best and self._pinned is None):
                    rates[option.k] = float(rate)
        in_force = self._best.k if self._pinned is None else self._pinned
        by_adapter = self._history.by_adapter.items()
        useless = self._acceptance.useless and self._best.k == self.choices[0]
        return Explanation(
            k=self._last.k,
            best_k=self._best.k,
            pinned=self._pinned,
            reason=self._describe_choice(useless),
            tokens_per_s=rates,
            acceptance=self._survival(self._history.base, in_force),
            gain=self._gain.read(self._cost).if_known,
            drafter_useless=useless and self._acceptance is self._history.base,
            acceptance_by_adapter={
                name: self._survival(each, in_force) for name, each in by_adapter if name and each.informed
            },
        )

    def knowledge(self) -> Knowledge:
        base = self._history.base
        return Knowledge(
            choices=self.choices,
            acceptance=tuple(base.state.mean.tolist()) if base.informed else (),
            cost=tuple(self._cost.state.mean.tolist()) if self._cost.ready else (),
        )

    def adopt(self, knowledge: Knowledge) -> None:
        """Start from what another replica has learned, unless it does not fit or was measured here."""
        if tuple(knowledge.choices) == self.choices:
            self._history.base.state.adopt(knowledge.acceptance)
            if not self._cost.ready:
                self._cost.state.adopt(knowledge.cost)
            self._steps_to_review = 0

    def _survival(self, acceptance: Acceptance, k: int) -> tuple[float, ...]:
        chances = acceptance.chances([k])[0].cumprod()[: self._max_k]
        return tuple(chances.tolist()) if acceptance.informed else ()

    def _work(self, step: Step) -> Work:
        return Work(
            requests=len(step.verified),
            passes=self._cost.passes_at(step.drafted),
            longest=min(max(set(step.verified), default=0), self._max_k),
            draft_tokens=sum(step.verified),
            context_tokens=step.load.context_tokens,
            prefill_tokens=step.load.prefill_tokens,
            caught_up_tokens=step.caught_up_tokens,
        )

    def _plan(self, load: Load) -> Plan:
        if self._forecast is None or self._steps_to_review <= 0 or _has_moved(self._forecast.load, load):
            self._forecast = self._review(load)
        self._steps_to_review -= 1
        if self._pinned is not None:
            option, reason = Option(self._pinned), Reason.PINNED
        elif self._probe:
            option, reason = self._probe.pop(), Reason.PROBE
        else:
            option, reason = self._best, Reason.BEST
        self._prober.tick(option.k)

        lengths = self._forecast.lengths(option, load)
        lookup = self._lookup if self._pinned is None else NO_LOOKUP
        if self._keeps_equal and option.k != self._best.k:
            lookup = NO_LOOKUP  # Its lengths are another K's.
        k = option.k if option.k in lengths else max(lengths)
        is_equal = self._keeps_equal and not option.trimmed

        # A pinned K and a probe are never cut, so that they show what that K does.
        if reason is not Reason.BEST or not option.k:
            return Plan(k, lengths, reason, lookup, None, self._wait_s, is_equal)
        if (
            k and self._costs
        ):  # The costs end each draft, so raise K to the maximum. Trimmed requests stay so.
            k, lengths = self._max_k, tuple(bytes(lengths).replace(bytes([k]), bytes([self._max_k])))
        return Plan(k, lengths, reason, lookup, self._costs, self._wait_s, self._keeps_equal)

    def _review(self, load: Load) -> Forecast:
        """Forecast every option, choose the best, and decide whether to probe another first."""
        history, requests, relative = self._history, load.requests or (), None
        history.by_request.add(requests)
        history.flush()
        self._acceptance = history.leading(requests)
        if requests and self._max_k:
            relative = history.relative(requests, self._acceptance, by_request=not load.equal_drafts)
        ks = sorted({0, self._pinned or 0, *self.choices})
        forecast = forecast_options(load, ks, self._acceptance, relative, self._cost, self._arrivals)

        asleep = Work(max(load.decoding, 1), 0, 0, 0, load.context_tokens)
        wake_s = self._cost.catch_up_s(asleep, load.backlog_tokens)
        self._best = self._choose_best(forecast, wake_s)
        self._set_cutoffs(forecast)
        self._probe = self._pick_probe(forecast, wake_s) if self._cost.ready and self._pinned is None else []
        wait = min(load.decoding // REQUESTS_PER_SKIP, MAX_PENDING_STEPS) if self._cost.ready else 0
        self._steps_to_review = max(len(self._probe), wait)
        return forecast

    def _choose_best(self, forecast: Forecast, wake_s: float) -> Option:
        if self._acceptance.useless:  # Even if drafts seem free, since noise can hide a small loss for long.
            return Option(self.choices[0])
        current = self._best if self._best in forecast.options else Option(self._best.k)
        scores = np.log(forecast.tokens_per_s) - DEVIATIONS * forecast.deviation(current)
        waking = wake_s / forecast.seconds.item(0) / HORIZON_STEPS
        adjusted = {}
        for option, score in zip(forecast.options, scores.tolist(), strict=True):
            if option == current:
                score += MARGIN
            if option.k:
                score -= waking
            if option.k in self.choices:
                adjusted[option] = score
        return max(adjusted, key=adjusted.__getitem__)

    def _set_cutoffs(self, forecast: Forecast) -> None:
        best, cost, traits = self._best, self._cost, self._traits
        self._keeps_equal = cutoffs.keeps_equal(forecast, best, cost)
        if forecast.load.longest_lookup and self._max_k:
            self._lookup = cutoffs.lookup_prices(
                forecast, best, self._max_k, cost, self._keeps_equal, traits.scores_tokens
            )
            if self._acceptance.undecided:  # The drafter must get its chance to be judged.
                self._lookup = replace(self._lookup, threshold=math.inf, reading=0.0)
        self._costs = None
        if traits.scores_tokens and not self._keeps_equal:
            self._costs = cutoffs.marginal_costs(
                forecast, best, self._max_k, cost, self._history.by_confidence
            )
        if traits.is_remote:
            shortest = Option(next(filter(None, self.choices), 0))
            option = Option(self._pinned) if self._pinned else best if best.k else shortest
            self._wait_s = cutoffs.longest_wait_s(forecast, option, bool(self._pinned), cost)

    def _pick_probe(self, forecast: Forecast, wake_s: float) -> list[Option]:
        acceptance, best = self._acceptance, self._best
        if acceptance.is_suspect and self._test_steps and len(self.choices) > 1:
            # Finish the test outside the budget, or reporting a bad drafter could take thousands of steps.
            self._test_steps -= 1
            return [] if best.k else [Option(self.choices[1])]
        if best.k and 0 in self.choices and self._prober.may_time_k_0:
            needed = self._gain.read(self._cost).needs_timing
            return [Option(0)] * self._prober.time_k_0(forecast, best, needed)
        ks = self.choices
        if self._costs:  # The lengths come from the costs, so drafting is only turned on or off.
            ks = ks[:1] if best.k else ks[:2]
        noise = self._cost.noise
        probe = self._prober.pick(forecast, best, ks, noise, wake_s, acceptance.undecided, acceptance.useless)
        return [probe.option] * probe.steps if probe else []

    def _is_sampled(self, step: Step) -> bool:
        passes = min(step.drafted, 1) if self._traits.scores_tokens else step.drafted
        self._steady_steps = self._steady_steps + 1 if passes == self._steady_passes else 1
        self._steady_passes = passes
        stride = max(min(len(step.verified) // REQUESTS_PER_SAMPLE, MOST_SKIPPED), 1)
        return self._steady_steps <= STEADY_STEPS or self._steady_steps % stride == 0

    def _describe_choice(self, useless: bool) -> str:
        best, last = self._best, self._last
        if self._pinned is not None:
            return f"K is pinned at {self._pinned}."
        if useless:
            return f"K={best.k}, because nearly no draft is accepted."
        if self._forecast is None or not self._cost.ready:
            return "Too few steps have been timed to predict throughput."
        if last.reason is Reason.PROBE and best.k and not last.k:
            return f"Timing K=0 briefly, to compare K={best.k} with it."
        if last.reason is Reason.PROBE:
            return f"Trying K={last.k} briefly, in case it beats K={best.k}."
        if not best.k:
            return "At this load, drafts are not expected to save more time than they cost."
        trimmed = ", with shorter drafts for hard requests," if best.trimmed else ""
        sentence = f"K={best.k}{trimmed} is expected to be the fastest at this load."
        if self._costs:
            return f"{sentence} Each draft is longer or shorter than that, by the drafter's confidence."
        return sentence


def _has_moved(before: Load, now: Load) -> bool:
    change = abs(now.decoding - before.decoding) + abs(now.draftable - before.draftable)
    return change + 2 * abs(now.joining - before.joining) > before.decoding / 2.5
