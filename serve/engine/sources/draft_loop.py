"""A draft model in the target's own workers, run by our loop (`workers/draft_loop.py`) in place of vLLM's."""

import math
from collections.abc import Mapping, Sequence

import msgspec
from vllm.v1.outputs import ModelRunnerOutput

from autoscale.speculation import DrafterTraits, Load, Plan, Step
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.sources.after_step import AfterStepSource
from serve.engine.sources.base import Beginning, Scheduled, SourceContext
from serve.engine.sources.sleep import DrafterSleep
from serve.protocol.drafts import Draft, Job


class DraftLoopSource(AfterStepSource):
    """The drafter never runs within a step, so each step joins its backlog until it has to draft."""

    traits = DrafterTraits(scores_tokens=True)
    continues_drafts = True

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._sleep = DrafterSleep(self.scheduler)
        self._already_read: dict[str, int] = {}

    def after_scheduling(self, batch: Sequence[Scheduled]) -> None:
        self._sleep.admit(batch)
        self._sleep.backlog.record((each.span for each in batch), drafter_runs=False)

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        return self._sleep.offer(batch, super().offer(batch, load))

    def fetch(self, lengths: Mapping[str, int], plan: Plan) -> tuple[list[Draft], int]:
        requests, jobs = self.scheduler.requests, []
        for name, start, end in self._sleep.catch_up((name, requests[name].num_tokens) for name in lengths):
            start = min(start + self._already_read.get(name, 0), end - 1)
            tokens, noise = requests[name].all_token_ids[start:end], self._noise.of(name)
            if not self._sleep.backlog.is_current(name):
                jobs.append(Job(name, start, tokens, 0))
                continue
            given, chances = self._beginnings.get(name, Beginning())
            noise = noise and msgspec.structs.replace(noise, keys=noise.keys[len(given) :])
            length, survival = lengths[name] - len(given), math.prod(chances)
            jobs.append(Job(name, start, [*tokens, *given], length, noise=noise, survival=survival))
        if not jobs:
            return [], 0
        drafts = self.executor.collective_rpc("draft", args=(jobs, plan.costs or MarginalCosts.free()))[0]
        return drafts, sum(len(job.tokens) for job in jobs if len(job.tokens) > 2)

    def observe(self, step: Step, result: ModelRunnerOutput) -> Step:
        drafts = self._unverified
        step = super().observe(step, result)
        # A drafter has read all of its own draft but the last token.
        self._already_read = {
            request: len(self._beginnings.get(request, Beginning()).tokens)
            + min(sum(hit for _, hit in trials) + 1, len(drafts[request].tokens))
            for request, trials in step.trials.items()
        }
        return step

    def backlog(self, scheduled: Scheduled) -> int:
        return self._sleep.backlog.missed(scheduled.span) - self._already_read.get(scheduled.id, 0)

    def reread(self) -> None:
        self._sleep.reread()
        self._already_read, self._unverified = {}, {}

    def forget(self, request: str) -> None:
        super().forget(request)
        self._sleep.forget(request)
