"""The simulated device: it gives each step its tokens, and a place in time."""

import functools
import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids
from vllm.v1.worker.utils import get_uniform_decode_token_count

from serve.engine.instructions import Instructions, instructions_in, report_seconds
from tests.rehearsal.graphs import FULL, NONE, PIECEWISE
from tests.rehearsal.traffic import job

FULL_GRAPH_HOST_S = 0.001
LAUNCHES = {FULL: 0, PIECEWISE: 1, NONE: 2}  # In units of the assumed host time.
DRAFTER_LAUNCHES = 0.1  # For a head or a block outside its graphs. A draft model takes that for each pass.
NOISE = 0.03
PROFILED = job(random.Random(0), 0, 10_000, is_mixed=False)


@dataclass
class Clock:
    """The host launches a step while the device still runs the one before."""

    host_s: float
    """What the host takes to launch a step in piecewise graphs."""
    shares_thread: bool
    """At TP 1 the scheduler waits while its worker launches."""
    now: float = 0.0
    _host_free: float = 0.0
    _device_free: float = 0.0

    def run(self, launches, drafter_launches, target_s, drafter_s):
        """Returns when the step's tokens are ready."""
        began = max(self.now, self._host_free)
        launched = began + FULL_GRAPH_HOST_S + launches * self.host_s
        sampled = max(max(began, self._device_free) + target_s, launched)
        self._host_free = launched + drafter_launches * self.host_s
        self._device_free = max(sampled + drafter_s, self._host_free)
        if self.shares_thread:
            self.now = self._host_free
        return sampled


class Device:
    def __init__(self, machine, graphs, config, clocks, splits_decodes):
        self.jobs = {}
        self.steps = Counter()
        self._machine, self._graphs, self._clocks = machine, graphs, clocks
        self._block, self._drafting = config.num_speculative_tokens, config.speculative_config
        self._splits_decodes = splits_decodes and config.scheduler_config.async_scheduling
        self._drafts_before_output = not config.use_v2_model_runner
        self._has_timer, self._last_ready = config.scheduler_config.async_scheduling, 0.0
        self._acceptance = functools.cache(machine.acceptance)
        self._contexts, self._chances, self._noise = {}, {}, random.Random(0)

    def execute(self, step):
        """The step's output, and when each clock has it."""
        for name in step.finished_req_ids:
            for state in self.jobs, self._contexts, self._chances:
                state.pop(name, None)
        for new in step.scheduled_new_reqs:
            if new.req_id not in self.jobs:
                self.jobs[new.req_id] = replace(PROFILED, prompt=len(new.prompt_token_ids))
            self._contexts[new.req_id] = new.num_computed_tokens
        scheduled, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        if not scheduled:
            return ModelRunnerOutput([], {}), [clock.now for clock in self._clocks]
        rows = sort_batch_req_ids(scheduled, drafts, self._block + 1)
        if self._splits_decodes:
            self.steps["misread"] += self._misread(step, rows)
        given = instructions_in(step)
        ready, launch = self._time(
            step, given, any(self._contexts[row] < self.jobs[row].prompt for row in rows)
        )
        given = given or Instructions()
        lookups, on_host = {each.request: each for each in given.lookups}, set(given.host_drafts)
        sampled = [
            self._sample(row, scheduled[row], drafts.get(row, ()), lookups.get(row), row in on_host)
            for row in rows
        ]
        block = self._graphs.block(step.num_spec_tokens_to_schedule) if self._drafting else 0
        self._chances |= {row: self._acceptance(self.jobs[row].workload, block) for row in rows}
        places = {row: place for place, row in enumerate(rows)}
        output = ModelRunnerOutput(rows, places, sampled, cudagraph_stats=launch)
        if self._has_timer:
            report_seconds(output, ready[0] - self._last_ready)
        self._last_ready = ready[0]
        return output, ready

    def draft(self, name, length):
        """What a drafter outside the engine would send: its tokens and their chances."""
        job, start, chances = self.jobs[name], self._contexts[name] + 1, self._chances[name][:length]
        return [job.text[at] * (job.luck[at] < chance) for at, chance in enumerate(chances, start)], chances

    def _time(self, step, given, has_prefill):
        requests, tokens = len(step.num_scheduled_tokens), step.total_num_scheduled_tokens
        longest, k = max(step.num_scheduled_tokens.values()), step.num_spec_tokens_to_schedule
        uniform = get_uniform_decode_token_count(requests, tokens, longest, not has_prefill)
        mode, padded = self._graphs.dispatch(requests, tokens, uniform, None if has_prefill else longest)
        drafter_s = drafter_launches = 0.0
        if self._drafting and (given is None or given.drafter_runs):
            drafter_s = self._machine.drafter_s(
                self._graphs.drafter_rows(requests, k), padded, k, self._graphs.block(k)
            )
            if not self._graphs.drafter_is_graphed(requests, padded, uniform, k):
                drafter_launches = DRAFTER_LAUNCHES * (k if self._drafting.uses_draft_model() else 1)
        self.steps["all"] += 1
        self.steps["full"] += mode == FULL
        noise = self._noise.lognormvariate(0, NOISE)
        times = noise * self._machine.target_s(padded), noise * drafter_s
        if self._drafts_before_output:
            times = sum(times), 0.0
        ready = [clock.run(LAUNCHES[mode], drafter_launches, *times) for clock in self._clocks]
        return ready, CUDAGraphStat(tokens, padded, padded - tokens, str(mode))

    def _sample(self, row, length, draft, lookup, is_on_host):
        job, start = self.jobs[row], self._contexts[row] + length - len(draft)
        text, end = job.text, start
        if lookup:
            generated = list(text[lookup.start : start])
            if not lookup.has_draft or generated == lookup.tokens[: len(generated)]:
                draft, is_on_host = lookup.tokens[len(generated) :][: len(draft)], True
        for place, token in enumerate(draft):
            is_right = text[end] == token if is_on_host else job.luck[end] < self._chances[row][place]
            if not is_right:
                break
            end += 1
        self._contexts[row] = end
        return text[start : end + 1] if start >= job.prompt else []

    def _misread(self, step, rows):
        """The rows that MLA would take for prefills, and give a context with rejected tokens in it."""
        lengths = [step.num_scheduled_tokens[row] for row in rows]
        batch = SimpleNamespace(
            max_query_len=max(lengths),
            num_reqs=len(rows),
            num_actual_tokens=sum(lengths),
            query_start_loc_cpu=torch.tensor([0, *itertools.accumulate(lengths)]),
        )
        decodes, *_ = split_decodes_and_prefills(batch, self._block + 1, require_uniform=True)
        cached = step.scheduled_cached_reqs
        on_host = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        return sum(on_host[row] != self._contexts[row] for row in rows[decodes:] if row in on_host)
