"""A real scheduler, ours or vLLM's, in vLLM's loop around the simulated device."""

import itertools
from collections import deque
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from autoscale.simulation.estimated import POOL_HITS, POOL_LINK_S
from serve.engine.attention_limits import NO_LIMITS, AttentionLimits
from serve.engine.options import profile_seconds
from serve.engine.scheduling import planner
from serve.engine.scheduling.profiler import profile_steps
from serve.engine.scheduling.scheduler import build_scheduler
from serve.engine.sources import after_step
from serve.protocol.drafts import Draft
from tests.rehearsal.configs import SPLITS_DECODES, config_for
from tests.rehearsal.device import Clock, Device
from tests.rehearsal.graphs import V1Graphs, V2Graphs
from tests.rehearsal.machines import machine, swept_pair

PAGE, PAGES = 128, 8192  # Nothing is preempted.


class Engine:
    """It keeps a clock for each assumed host time. The scheduler and arrivals go by the first."""

    def __init__(self, model, options, heads, host_times):
        self.config = config = config_for(model, options, heads)
        self.machine = machine(swept_pair(model))
        self.clocks = [Clock(host_s, model.tensor_parallel == 1) for host_s in host_times]
        is_ours = "scheduler_cls" in options
        self.graphs = V2Graphs(config, is_ours) if config.use_v2_model_runner else V1Graphs(config)
        splits_decodes = is_ours and model.model in SPLITS_DECODES
        self.device = Device(self.machine, self.graphs, config, self.clocks, splits_decodes)

        spec = FullAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=1, dtype=torch.float32)
        config.cache_config.block_size, config.cache_config.num_gpu_blocks = PAGE, PAGES
        self.scheduler = (build_scheduler if is_ours else AsyncScheduler)(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(PAGES, [], [KVCacheGroupSpec(["layer"], spec)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=PAGE,
        )
        self._queue, self._names, self._is_ours = deque(), map(str, itertools.count()), is_ours
        if is_ours:
            self._start_planner(model, splits_decodes)

    @property
    def now(self):
        return self.clocks[0].now

    @property
    def is_busy(self):
        return bool(self._queue) or self.scheduler.has_requests()

    def add(self, job):
        name = next(self._names)
        sampling = {"temperature": 0.7, "seed": 1} if job.is_seeded else {"temperature": 0}
        params = SamplingParams(max_tokens=job.answer, **sampling)
        self.device.jobs[name] = job
        self.scheduler.add_request(Request(name, job.text[: job.prompt], params, None))
        return name

    def step(self):
        """As `EngineCore.step_with_batch_queue`. Returns the requests' new tokens."""
        if self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self._queue.append((step, *self.device.execute(step)))
            if self.config.scheduler_config.async_scheduling and len(self._queue) < 2:
                return []
        step, result, ready = self._queue.popleft()
        for clock, ready_at in zip(self.clocks, ready, strict=True):
            clock.now = max(clock.now, ready_at)
        outputs = self.scheduler.update_from_output(step, result)
        if self._is_ours and self.scheduler.planner.drafter.drafts_after_step and step.num_scheduled_tokens:
            self.scheduler.planner.after_step()
        return outputs[0].outputs if outputs else []

    def abort_all(self):
        self.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        while self.is_busy:
            self.step()

    def _start_planner(self, model, splits_decodes):
        planner.time = after_step.time = SimpleNamespace(perf_counter=lambda: self.now)
        limits = (
            AttentionLimits(True, self.config.num_speculative_tokens + 1) if splits_decodes else NO_LIMITS
        )
        self.scheduler.start_speculating(None, limits, self.graphs.as_data)
        core = SimpleNamespace(
            scheduler=self.scheduler,
            vllm_config=self.config,
            request_block_hasher=None,
            batch_queue=self._queue,
            step_fn=lambda: (self.step(), False),
            post_step=lambda _: None,
        )
        self.scheduler.planner.controller.calibrate(profile_steps(core, profile_seconds()))
        if model.speculation.is_separate:
            self.scheduler.planner.drafter.fetch = self._fetch_from_pool
        self.scheduler.planner.steer(model.speculation.k, model.speculation.looks_up)

    def _fetch_from_pool(self, lengths, _plan):
        """The pool has usually prepared its drafts while the target verified, as `specfleet plan` assumes."""
        drafts = [Draft(name, *self.device.draft(name, length)) for name, length in lengths.items()]
        if drafts:
            passes_s = self.machine.drafter_s(len(drafts), len(drafts), max(lengths.values()), 0)
            self.clocks[0].now += POOL_LINK_S + (1 - POOL_HITS) * passes_s
        return drafts, 0
