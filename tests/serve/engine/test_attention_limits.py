"""Our scheduler under seeded traffic, with vLLM's order of rows and its split of decodes from prefills.

The device is simulated: it only keeps each request's true context, and accepts drafts by chance.
"""

import functools
import inspect
import itertools
import math
import pkgutil
import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.model_executor.models import registry
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

from autoscale.lookup.offers import LookupPrices
from autoscale.speculation import Graphs, Plan, Reason
from autoscale.speculation.messages import NO_LOOKUP
from configs.schema.fleet import Model
from serve.engine.attention_limits import ANY_LENGTHS, NO_LIMITS, AttentionLimits, limits_of, strictest
from serve.engine.instructions import instructions_in
from serve.engine.options import engine_options
from serve.engine.resuming import GENERATED
from serve.engine.scheduling.scheduler import build_scheduler
from serve.protocol.drafts import Draft
from tests.heads import BLOCK, build_heads, speculation

PAGE, CONTEXT = 4, 64
MLA = AttentionLimits(equal_drafts=True, longest_decode=BLOCK + 1)


@pytest.fixture(scope="module")
def config_of(tiny, tmp_path_factory):
    root = build_heads(tmp_path_factory.mktemp("heads"), tiny / "target")

    @functools.cache
    def config_of(method, placement="colocated"):
        file = speculation(root, method)
        file["speculation"]["placement"] = placement
        engine = {"max_model_len": CONTEXT, "max_num_seqs": 8, "max_num_batched_tokens": 64}
        options = engine_options(Model(name="tiny", accelerator="cpu", engine=engine, **file))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
            patch.setattr("vllm.config.VllmConfig.__post_init__", lambda _: None)  # It wants Triton for V2.
            config = EngineArgs(**options).create_engine_config()
        config.scheduler_config.async_scheduling = placement == "colocated"
        return config

    return config_of


@pytest.fixture(autouse=True)
def v2(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")


class Engine:
    """vLLM's loop, which schedules a step before the last one's output is known."""

    def __init__(self, config, limits, pages=200, longest_decode=BLOCK + 1, seed=0):
        spec = FullAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=1, dtype=torch.float32)
        config.cache_config.block_size, config.cache_config.num_gpu_blocks = PAGE, pages
        self.scheduler = build_scheduler(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(pages, [], [KVCacheGroupSpec(["layer"], spec)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=PAGE,
        )
        self.scheduler.start_speculating(None, limits, Graphs())
        self.planner = self.scheduler.planner
        init_none_hash(sha256)
        self.depth = 2 if config.scheduler_config.async_scheduling else 1
        self.random, self.names, self.longest_decode = random.Random(seed), itertools.count(), longest_decode
        self.queue, self.contexts, self.requests = deque(), {}, {}
        self.misread, self.seen = [], Counter()
        self.accept = lambda drafts: self.random.randint(0, drafts)

    def add(self, prompt, max_tokens=30, **sampling):
        name, params = str(next(self.names)), SamplingParams(max_tokens=max_tokens, **sampling)
        hasher = get_request_block_hasher(PAGE, sha256)
        self.requests[name] = Request(name, prompt, params, None, block_hasher=hasher)
        self.scheduler.add_request(self.requests[name])

    def plan(self, lengths, lookups=NO_LOOKUP):
        def plan(load):
            planned = tuple(lengths(load))
            return Plan(max(planned, default=0), planned, Reason.BEST, lookups)

        self.planner.controller.plan = plan

    def step(self):
        step = self.scheduler.schedule()
        self.queue.append((step, self.execute(step)))
        if len(self.queue) == self.depth:
            self.scheduler.update_from_output(*self.queue.popleft())

    def execute(self, step):
        instructions = instructions_in(step)
        cached, drafts = step.scheduled_cached_reqs, step.scheduled_spec_decode_tokens
        joined = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        self.contexts |= joined
        on_host = joined | dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        rows = sort_batch_req_ids(step.num_scheduled_tokens, drafts, BLOCK + 1)
        lengths = [step.num_scheduled_tokens[row] for row in rows]
        # As `MLACommonMetadataBuilder.build` does, which gives a prefill the context that the host believes.
        for row in rows[self.decodes_among(lengths) :]:
            if on_host[row] != self.contexts[row]:
                self.misread.append((row, on_host[row] - self.contexts[row]))
        sampled = [
            self.sample(row, n, len(drafts.get(row, ()))) for row, n in zip(rows, lengths, strict=True)
        ]
        self.seen.update(looked_up=len(instructions.lookups) if instructions else 0)
        self.seen.update(preempted=len(step.preempted_req_ids or ()))
        self.seen.update(f"draft of {len(draft)}" for draft in drafts.values())
        self.seen.update(seeded_drafts=sum(self.requests[row].sampling_params.seed == 1 for row in drafts))
        return ModelRunnerOutput(rows, {row: place for place, row in enumerate(rows)}, sampled)

    def decodes_among(self, lengths):
        if not lengths:
            return 0
        batch = SimpleNamespace(
            max_query_len=max(lengths),
            num_reqs=len(lengths),
            num_actual_tokens=sum(lengths),
            query_start_loc_cpu=torch.tensor([0, *itertools.accumulate(lengths)]),
        )
        return split_decodes_and_prefills(batch, self.longest_decode, require_uniform=True)[0]

    def sample(self, row, length, drafts):
        """Odd requests repeat themselves."""
        request, start = self.requests[row], self.contexts[row] + length - drafts
        accepted = self.accept(drafts)
        self.contexts[row] = start + accepted
        if start < request.num_tokens:
            return []
        return [at % 3 if int(row) % 2 else 100 + at for at in range(start, start + 1 + accepted)]

    def serve_anything(self, steps=400):
        """Any plan, for requests that come, resume, share a prefix, sit out and run into their limits."""
        rng, scheduler = self.random, self.scheduler
        self.planner.steer("adaptive", lookup=True)
        scheduler.scheduler_config.long_prefill_token_threshold = rng.choice([0, 3, BLOCK + 1, 20])
        scheduler.max_num_scheduled_tokens = rng.choice([12, 64])
        for _ in range(steps):
            if rng.random() < 0.2 and len(scheduler.requests) < 10:
                prompt = [rng.randrange(5)] * rng.choice([1, BLOCK + 1, PAGE + 1, 9, 25, 50])
                kind = rng.choice([{}, {}, {}, {"seed": 1}, {"extra_args": {GENERATED: [7]}}])
                self.add(prompt, min(rng.choice([3, 20, CONTEXT]), CONTEXT - len(prompt)), **kind)
            k, trims = rng.randint(0, BLOCK), rng.random() < 0.5
            self.plan(
                lambda load, k=k, trims=trims: (rng.randint(0, k) if trims else k for _ in load.requests),
                LookupPrices(
                    (0.0, *(rng.random() for _ in range(BLOCK))), 0.0, rng.choice([0.0, 1.0, math.inf])
                ),
            )
            if scheduler.running and rng.random() < 0.1:  # As one with a slow grammar does.
                rng.choice(scheduler.running).next_decode_eligible_step = scheduler.current_step + 3
            self.step()
            if self.depth == 1:
                self.planner.after_step()
        for _ in range(20 * CONTEXT):
            if scheduler.has_unfinished_requests():
                self.step()
        assert not scheduler.has_unfinished_requests()
        return self


def seeded_runs(config, limits, **options):
    engines = [Engine(config, limits, (200, 36)[seed % 2], seed=seed, **options) for seed in range(4)]
    engines = [engine.serve_anything() for engine in engines]
    return [row for engine in engines for row in engine.misread], sum((e.seen for e in engines), Counter())


def rejecting(config, limits):
    """Two requests, each with a whole draft in flight that will be rejected."""
    config.scheduler_config.long_prefill_token_threshold = 0
    engine = Engine(config, limits)
    engine.accept = lambda _: 0
    engine.add([1, 2, 3])
    engine.add([4, 5, 6])
    engine.plan(lambda load: [BLOCK] * load.draftable)
    for _ in range(3):
        engine.step()
    return engine


@pytest.mark.parametrize(("limits", "misread"), [(NO_LIMITS, [("1", BLOCK)]), (MLA, [])])
def test_a_trimmed_draft_attends_to_rejected_tokens_unless_lengths_are_equal(config_of, limits, misread):
    engine = rejecting(config_of("eagle3"), limits)
    engine.plan(lambda _: (BLOCK, 1))
    engine.step()
    engine.step()
    assert engine.misread == misread


@pytest.mark.parametrize(("limits", "misread"), [(NO_LIMITS, [("0", BLOCK), ("1", BLOCK)]), (MLA, [])])
def test_a_prompt_as_long_as_a_whole_draft_does_not_go_before_decodes_at_k_0(config_of, limits, misread):
    engine = rejecting(config_of("eagle3"), limits)
    engine.plan(lambda load: [0] * load.draftable)
    engine.step()
    engine.add([9] * (BLOCK + 1))
    engine.step()
    engine.step()
    assert engine.misread == misread
    assert engine.contexts["2"] >= BLOCK + 1


def test_under_vllms_verification_a_seeded_request_neither_gets_drafts_nor_takes_them_from_others(
    config_of, monkeypatch
):
    monkeypatch.setattr(config_of("eagle3").speculative_config, "rejection_sample_method", "synthetic")
    engine = rejecting(config_of("eagle3"), MLA)
    engine.add([7, 8], seed=1)
    engine.seen.clear()
    for _ in range(10):
        engine.step()
    assert (engine.misread, +engine.seen) == ([], {f"draft of {BLOCK}": 20})
    assert engine.contexts["2"] == 2 + 9


def test_a_request_that_sits_steps_out_does_not_hold_the_others_to_its_last_length(config_of):
    engine = rejecting(config_of("eagle3"), MLA)
    engine.plan(lambda load: [0] * load.draftable)
    engine.step()
    engine.requests["1"].next_decode_eligible_step = engine.scheduler.current_step + 7
    engine.plan(lambda load: [BLOCK] * load.draftable)
    engine.seen.clear()
    for _ in range(6):
        engine.step()
    assert +engine.seen == {f"draft of {BLOCK}": 5}
    for _ in range(4):
        engine.step()
    assert engine.misread == []


@pytest.mark.parametrize("method", ["eagle3", "dspark", "draft_model"])
def test_no_row_is_given_a_false_context_whatever_makes_it_odd(config_of, method):
    misread, seen = seeded_runs(config_of(method), MLA)
    assert misread == []
    assert set(seen) == {
        "looked_up",
        "preempted",
        "seeded_drafts",
        *(f"draft of {n + 1}" for n in range(BLOCK)),
    }


@pytest.mark.parametrize("method", ["eagle3", "dspark", "draft_model"])
def test_the_same_traffic_is_misread_without_the_limits(config_of, method):
    misread, _ = seeded_runs(config_of(method), NO_LIMITS)
    assert len(misread) > 50


def test_the_default_limits_suit_a_backend_that_decodes_single_tokens(config_of):
    misread, seen = seeded_runs(config_of("eagle3"), AttentionLimits(), longest_decode=1)
    assert misread == []
    assert seen[f"draft of {BLOCK}"]
    assert seeded_runs(config_of("eagle3"), MLA, longest_decode=1)[0]


def test_a_pools_unequal_drafts_are_safe_because_its_target_is_synchronous(config_of):
    engine = Engine(config_of("draft_model", "separate"), AttentionLimits())

    def fetch(lengths, _plan):
        return [Draft(request, [1] * length, [0.9] * length) for request, length in lengths.items()], 0

    engine.planner.drafter.fetch = fetch
    assert engine.serve_anything().misread == []
    assert all(engine.seen[f"draft of {n + 1}"] for n in range(BLOCK))


def builder(path, **state):
    """vLLM's class, with its own threshold for decodes. Its constructor would need a GPU."""
    kind = pkgutil.resolve_name(f"vllm.{path}")
    made = kind.__new__(kind)
    vars(made).update(state)
    return made


ANY = [
    "v1.attention.backends.rocm_aiter_fa:AiterFlashAttentionMetadataBuilder",
    "v1.attention.backends.cpu_attn:CPUAttentionMetadataBuilder",
    "v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder",
    "v1.attention.backends.rocm_aiter_unified_attn:RocmAiterUnifiedAttentionMetadataBuilder",
    "v1.attention.backends.rocm_attn:RocmAttentionMetadataBuilder",
    "v1.attention.backends.triton_attn:TritonAttentionMetadataBuilder",
]


def test_the_backends_that_take_any_lengths_still_do():
    builders = list(map(builder, ANY))
    assert {type(each).__name__ for each in builders} == ANY_LENGTHS
    assert limits_of(builders) == NO_LIMITS
    for each in builders:
        source = inspect.getsource(type(each))
        assert "require_uniform" not in source
        # Linear attention asks the host only whether a request has any context.
        assert source.count("seq_lens_cpu_upper_bound") == 2 * type(each).__name__.startswith("GDN")


@pytest.mark.parametrize(
    "path",
    [
        "v1.attention.backends.mla.rocm_aiter_mla:AiterMLAMetadataBuilder",
        "v1.attention.backends.mla.triton_mla:TritonMLAMetadataBuilder",
        "v1.attention.backends.mamba2_attn:Mamba2AttentionMetadataBuilder",
        "v1.attention.backends.mla.rocm_aiter_mla_sparse:ROCMAiterMLASparseMetadataBuilder",
    ],
)
def test_one_backend_that_splits_decodes_from_prefills_limits_the_engine(config_of, path):
    strict = builder(path, vllm_config=config_of("eagle3"))
    strict._init_reorder_batch_threshold(1)
    assert limits_of([builder(ANY[-1]), strict]) == AttentionLimits()
    strict._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
    assert limits_of([builder(ANY[-1]), strict]) == MLA


def test_an_unknown_backend_gets_equal_drafts_even_if_it_builds_on_a_known_one():
    unknown = type("Unknown", (type(builder(ANY[-1])),), {})
    assert limits_of([unknown.__new__(unknown)]) == AttentionLimits(True, math.inf)


def test_the_strictest_stage_of_a_pipeline_decides():
    assert strictest([NO_LIMITS, AttentionLimits(True, math.inf), MLA]) == MLA
    assert strictest([NO_LIMITS, AttentionLimits(True, math.inf)]).equal_drafts
