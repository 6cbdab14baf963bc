"""Chooses, every step, the plan with the most expected tokens a second."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from autoscale.speculation.acceptance import TRIAL_DRAFTS, Acceptance, Counts
from autoscale.speculation.belief import Floats
from autoscale.speculation.cost import StepCost, Work
from autoscale.speculation.ease import Ease
from autoscale.speculation.gain import GainMeter
from autoscale.speculation.lookup import LookupTerms, lookup_terms
from autoscale.speculation.messages import Explanation, Knowledge, Load, Plan, Reason, Step
from autoscale.speculation.options import Forecast, Option, forecast
from autoscale.speculation.probing import HORIZON_STEPS, Prober

LONGEST_DRAFT = 64
MARGIN = 0.005  # A rival must win by this much, and by a share of our doubt, to unseat the settled plan.
DOUBT_SHARE = 0.2
TRIM_MARGIN = 0.02  # Picking out the requests that look hard flatters a trimmed plan.
REQUESTS_PER_SKIP = 8  # A larger batch changes more slowly and is dearer to review, so it waits longer.
MAX_PENDING_STEPS = 32
REQUESTS_PER_SAMPLE = 64  # At a steady K a large batch repeats itself, so a sample of its steps is enough.
STEADY_STEPS, MOST_SKIPPED = 5, 4


class Controller:
    """Learns acceptance and step cost from `observe`, and answers `plan`. It has no clock and does no I/O."""

    def __init__(self, choices: Iterable[int] = (0, 1, 2, 3, 5, 7), seed: int = 0) -> None:
        self.choices = tuple(sorted(set(choices)))
        if not self.choices or self.choices[0] < 0 or self.choices[-1] > LONGEST_DRAFT:
            raise ValueError(f"choices must be lengths from 0 to {LONGEST_DRAFT}, not {self.choices}")
        self._max_k = self.choices[-1]
        self._acceptance = Acceptance(max(self._max_k, 1))
        self._ease = Ease()
        self._cost = StepCost(self._max_k)
        self._prober = Prober(seed)
        self._gain = GainMeter()
        self._pending: dict[int, list[Step]] = {}  # By the longest draft verified.
        self._run = (0, 0)  # The latest step's setting, and how many steps in a row have had it.
        self._skipped = 0
        self._lookup = LookupTerms()
        self._forecast: Forecast | None = None
        self._steps_to_review = 0
        self._best = Option(0)
        self._probing: list[Option] = []  # One entry for each step of the probe that is left.
        self._trial_steps = TRIAL_DRAFTS  # They end a trial whose drafts never come.
        self._pinned: int | None = None
        self._last = Plan(0, (), Reason.IDLE)

    def plan(self, load: Load) -> Plan:
        if not load.draftable:
            self._last = Plan(0, (), Reason.IDLE)
            return self._last
        if self._forecast is None or self._steps_to_review <= 0 or _moved(self._forecast.load, load):
            self._forecast = self._review(load)
        self._steps_to_review -= 1
        if self._pinned is not None:
            option, reason = Option(self._pinned), Reason.PINNED
        elif self._probing:
            option, reason = self._probing.pop(), Reason.PROBE
        else:
            option, reason = self._best, Reason.BEST
        self._prober.tick(option.k)
        lengths = self._forecast.lengths(option, load)
        lookup = self._lookup if load.matches and self._pinned is None else LookupTerms()
        if option.k and any(lookup.beats_drafter) and not self._acceptance.undecided:
            lengths = lookup.left_to_drafter(lengths, load.matches)
        self._last = Plan(option.k if option.k in lengths else max(lengths), lengths, reason, lookup.lengths)
        return self._last

    def choose(self, load: Load) -> int:
        return self.plan(load).k

    def observe(self, step: Step) -> None:
        work = self._work_in(step)
        if self._cost.ready and 0 < step.seconds < math.inf:
            self._gain.record(work, sum(step.accepted), step.seconds)
        if not step.verified:
            return
        (before, run), now = self._run, self._setting_of(step)
        self._run = now, (run := run + 1 if now == before else 1)
        if run > STEADY_STEPS and run % max(min(len(step.verified) // REQUESTS_PER_SAMPLE, MOST_SKIPPED), 1):
            self._skipped += 1
        else:
            self._learn(step, work)

    def forget(self, request_id: str) -> None:
        self._ease.forget(request_id)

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
            expected = self._expected_tokens_per_s(self._forecast)
            for option, rate in zip(self._forecast.options, expected, strict=True):
                if not option.trimmed or (option == self._best and self._pinned is None):
                    rates[option.k] = float(rate)
        in_force = self._best.k if self._pinned is None else self._pinned
        survival = self._acceptance.chances([in_force])[0].cumprod()[: self._max_k]
        useless = self._acceptance.useless and self._best.k == self.choices[0]
        return Explanation(
            k=self._last.k,
            best_k=self._best.k,
            pinned=self._pinned,
            reason=self._sentence(useless),
            tokens_per_s=rates,
            acceptance=tuple(survival.tolist()) if self._acceptance.informed else (),
            gain=self._gain.read(self._cost).if_known,
            drafter_useless=useless,
        )

    def knowledge(self) -> Knowledge:
        return Knowledge(
            choices=self.choices,
            acceptance=tuple(self._acceptance.belief.mean.tolist()) if self._acceptance.informed else (),
            cost=tuple(self._cost.belief.mean.tolist()) if self._cost.ready else (),
        )

    def adopt(self, knowledge: Knowledge) -> None:
        """Start from what another replica has learned. Knowledge that does not fit is ignored."""
        if tuple(knowledge.choices) == self.choices:
            self._acceptance.belief.adopt(knowledge.acceptance)
            self._cost.belief.adopt(knowledge.cost)
            self._steps_to_review = 0

    def _expected_tokens_per_s(self, outlook: Forecast) -> Floats:
        return outlook.tokens_per_s

    def _setting_of(self, step: Step) -> int:
        return step.drafted

    def _work_in(self, step: Step) -> Work:
        return Work(
            requests=len(step.verified),
            passes=min(step.drafted, self._max_k),
            longest=min(max(set(step.verified), default=0), self._max_k),
            draft_tokens=sum(step.verified),
            context_tokens=step.load.context_tokens,
            prefill_tokens=step.load.prefill_tokens,
            caught_up_tokens=step.caught_up_tokens,
        )

    def _learn(self, step: Step, work: Work) -> None:
        if 0 < step.seconds < math.inf:
            self._cost.record(work, step.seconds, step.drafting_seconds)
        self._note_drafts(step)

    def _note_drafts(self, step: Step) -> None:
        step = step.drafters_part()
        self._queue(min(max(set(step.verified)), self._max_k), step)

    def _queue(self, longest: int, step: Step) -> None:
        self._pending.setdefault(longest, []).append(step)
        if len(self._pending[longest]) > MAX_PENDING_STEPS:
            self._count_pending()

    def _review(self, load: Load) -> Forecast:
        """Weigh the options afresh, settle on one, and decide whether to probe another first."""
        self._ease.enrol(load.requests or ())
        self._count_pending()
        may_trim = self._max_k and not load.equal_drafts
        ease = self._ease.of(load.requests) if load.requests and may_trim else None
        ks = sorted({0, self._pinned or 0, *self.choices})
        outlook = forecast(load, ks, self._acceptance, ease, self._cost)
        wake_s = self._cost.wake_s(load)
        self._best = self._settle(outlook, wake_s)
        if load.matches and self._max_k:
            self._lookup = lookup_terms(outlook, self._best, self._max_k, self._cost)
        self._probing = self._probe(outlook, wake_s) if self._cost.ready and self._pinned is None else []
        wait = min(load.decoding // REQUESTS_PER_SKIP, MAX_PENDING_STEPS) if self._cost.ready else 0
        self._steps_to_review = max(len(self._probing), wait)
        return outlook

    def _probe(self, outlook: Forecast, wake_s: float) -> list[Option]:
        if self._acceptance.on_trial and self._trial_steps and len(self.choices) > 1:
            # Outside the budget, or the operator could wait for thousands of steps to hear of a bad drafter.
            self._trial_steps -= 1
            return [] if self._best.k else [Option(self.choices[1])]
        if self._best.k and 0 in self.choices and self._prober.may_time_k_0:
            needed = self._gain.read(self._cost).is_fading
            return [Option(0)] * self._prober.time_k_0(outlook, self._best, needed)
        noise, undecided, useless = self._cost.noise, self._acceptance.undecided, self._acceptance.useless
        probe = self._prober.pick(outlook, self._best, self._rivals(), noise, wake_s, undecided, useless)
        return [probe.option] * probe.steps if probe else []

    def _rivals(self) -> Collection[int]:
        """The Ks that are worth a probe."""
        return self.choices

    def _settle(self, outlook: Forecast, wake_s: float) -> Option:
        if self._acceptance.useless:  # However cheap its drafts seem: noise can hide a small loss for long.
            return Option(self.choices[0])
        settled = self._best if self._best in outlook.options else Option(self._best.k)
        scores = np.log(outlook.tokens_per_s) - DOUBT_SHARE * outlook.doubt(settled)
        waking = wake_s / outlook.seconds[0] / HORIZON_STEPS
        merits = {
            option: score
            + MARGIN * (option == settled)
            - waking * (option.k > 0)
            - TRIM_MARGIN * option.trimmed
            for option, score in zip(outlook.options, scores.tolist(), strict=True)
            if option.k in self.choices
        }
        return max(merits, key=merits.__getitem__)

    def _count_pending(self) -> None:
        """Count many steps' drafts at once: numpy's time goes on calls, not on elements."""
        pending, self._pending = self._pending, {}
        for k, steps in pending.items():
            elapsed, self._skipped = len(steps) + self._skipped, 0
            self._acceptance.age(elapsed)
            self._ease.age(elapsed)
            if not k:
                continue
            verified = _joined(step.verified for step in steps)
            accepted = np.minimum(_joined(step.accepted for step in steps), verified)
            self._acceptance.record(k, verified, accepted)
            batches = [step.requests for step in steps if step.requests is not None]
            if len(batches) == len(steps):
                self._ease.record(batches, verified, accepted)

    def _sentence(self, useless: bool) -> str:
        if self._pinned is not None:
            return f"K is pinned at {self._pinned}."
        if useless:
            return f"K={self._best.k}, because nearly no draft is accepted."
        if self._forecast is None or not self._cost.ready:
            return "Too few steps have been timed to predict throughput."
        if self._last.reason is Reason.PROBE and self._best.k and not self._last.k:
            return f"Timing K=0 briefly, to compare K={self._best.k} with it."
        if self._last.reason is Reason.PROBE:
            return f"Trying K={self._last.k} briefly, in case it beats K={self._best.k}."
        if not self._best.k:
            return "At this load, drafts are not expected to save more time than they cost."
        trimmed = ", with shorter drafts for hard requests," if self._best.trimmed else ""
        return f"K={self._best.k}{trimmed} is expected to be the fastest at this load."


def _moved(before: Load, now: Load) -> bool:
    change = abs(now.decoding - before.decoding) + abs(now.draftable - before.draftable)
    return change + 2 * abs(now.joining - before.joining) > before.decoding / 2.5


def _joined(rows: Iterable[tuple[int, ...]]) -> Counts:
    """Through bytes, which is several times faster than having numpy read the integers."""
    return np.frombuffer(b"".join(map(bytes, rows)), np.uint8)
