"""Runs methods in engines inside this process, one after another, and writes down what each did.

    python -m tests.serve.engine.drive CHECKPOINTS REPORTS METHOD...

The environment chooses the model runner, which is why this is a process of its own.
"""

import functools
import itertools
import json
import os
import random
import shutil
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from autoscale.lookup.offers import LookupPrices
from autoscale.speculation import Graphs, Plan, Reason, profile
from autoscale.speculation.marginal import MarginalCosts
from configs.schema.fleet import Model
from serve.engine import attention_limits
from serve.engine.api.sampler_limits import allow_options_with_drafts
from serve.engine.attention_limits import NO_LIMITS, AttentionLimits
from serve.engine.instructions import instructions_in
from serve.engine.options import engine_options
from serve.engine.scheduling.profiler import profile_steps
from serve.engine.sources.base import DraftSource, SourceContext
from serve.engine.sources.draft_loop import DraftLoopSource
from tests.heads import BLOCK, CANDIDATE_HEADS, FOLDERS, SAMPLED_PROMPT, A, B, speculation

# Small steps, so that prefills are chunked and share their steps with decoding.
ENGINE = {"dtype": "float32", "block_size": 32, "max_num_batched_tokens": 64, "max_num_seqs": 4}
ENGINE |= {"kv_cache_memory_bytes": 2**24, "distributed_executor_backend": "uni"}
TWO_WORDS = {"temperature": 2, "allowed_token_ids": [A, B]}
PRICES = LookupPrices((0.0,) * (BLOCK + 1), 1.3, 1.3)  # A match of more than 2 tokens beats the drafter.
KS = (BLOCK, BLOCK, 1, 0, 3, 2, 0, 0)


class Driven:
    """An engine, with a record of each step's K, the drafter's passes and what the controller was told."""

    def __init__(self, root, method, **changes):
        model = Model(
            name="tiny", accelerator="cpu", **speculation(root, method) | {"engine": ENGINE} | changes
        )
        self.engine = LLM(**engine_options(model)).llm_engine
        core = self.engine.engine_core.engine_core
        self.scheduler, worker = core.scheduler, core.model_executor.driver_worker.worker
        self.runner, self.asynchronous = worker.model_runner, core.async_scheduling
        self.v2 = worker.use_v2_model_runner
        self.drafter = self.runner.speculator if self.v2 else self.runner.drafter
        self.steps, self.observed, self.numbers = [], [], itertools.count()
        spy(self.runner, "execute_model", self._executing)
        if method != "ngram":
            spy(self.drafter.model, "forward", lambda *_, **__: self.steps[-1].update(["passes"]))
        spy(self.scheduler.planner.controller, "observe", self.observed.append)

    def restart_planner(self, limits):
        self.scheduler.start_speculating(self.scheduler.planner.drafter.executor, limits, Graphs())
        spy(self.scheduler.planner.controller, "observe", self.observed.append)

    def _executing(self, step, *_, **__):
        if step.num_scheduled_tokens:
            catches_up = int(bool(instructions_in(step).catch_up))
            self.steps.append(Counter(k=step.num_spec_tokens_to_schedule, passes=0, catches_up=catches_up))

    def generate(self, lengths, tokens, ks, lookup=False, grammar=None, seeded=None):
        """Greedy text for prompts of these lengths, with the next of `ks` in force at each step."""
        self.steps, self.observed[:] = [], []
        if seeded:
            params = SamplingParams(**seeded, seed=1, max_tokens=tokens)
            seeded_name = str(next(self.numbers))
            self.engine.add_request(seeded_name, {"prompt_token_ids": SAMPLED_PROMPT}, params)
        for place, length in enumerate(lengths):
            regex = StructuredOutputsParams(regex="[ab]+") if place == grammar else None
            params = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, structured_outputs=regex)
            prompt = random.Random(length).choices(range(250), k=length)
            self.engine.add_request(str(next(self.numbers)), {"prompt_token_ids": prompt}, params)
        ks, done = itertools.cycle(ks), []
        while self.engine.has_unfinished_requests() or self.scheduler.planner._in_flight:
            self.scheduler.planner.steer(next(ks), lookup)
            done += [output for output in self.engine.step() if output.finished]
        sampled = [each.outputs[0].token_ids for each in done if each.outputs[0].logprobs is None]
        texts = [
            {
                "prompt": request.prompt_token_ids,
                "grammar": grammar is not None and len(request.prompt_token_ids) == lengths[grammar],
                "output": list(choice.token_ids),
                "logprobs": [
                    at[token].logprob for at, token in zip(choice.logprobs, choice.token_ids, strict=True)
                ],
            }
            for request in done
            for choice in request.outputs
            if choice.logprobs is not None
        ]
        drafts = [
            {"verified": verified, "accepted": accepted, "looked_up": request in step.looked_up}
            for step in self.observed
            for request, verified, accepted in zip(step.requests, step.verified, step.accepted, strict=True)
        ]
        steps = [{**ran, "told": told.drafted} for ran, told in zip(self.steps, self.observed, strict=True)]
        seeded_hits = sum(
            accepted
            for step in self.observed
            for request, accepted in zip(step.requests, step.accepted, strict=True)
            if seeded and request.split("-")[0] == seeded_name
        )
        return {
            "texts": texts,
            "drafts": drafts,
            "steps": steps,
            "sampled": sampled,
            "seeded_hits": seeded_hits,
        }


def spy(owner, name, see):
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (see(*args, **kwargs), stock(*args, **kwargs))[1])


def with_lookup(driven):
    """How long steps take decides what a free controller plans, so the plans are fixed here."""

    def plan(load):
        return Plan(3, (3,) * load.draftable, Reason.BEST, PRICES)

    driven.scheduler.planner.controller.plan = plan
    try:
        return driven.generate((7, 12), 18, ["adaptive"], lookup=True)
    finally:
        del driven.scheduler.planner.controller.plan


def with_known_answers(driven):
    """Sampled text, which no drafter can guess: alone, from a prediction, and from the memory."""
    planner, runs = driven.scheduler.planner, {}
    longest = planner.drafter.allowed.longest_lookup
    prices = LookupPrices((0.0,) * (longest + 1), 0.5, 0.5)
    costs = MarginalCosts((0.9,) * 9, 0.01, 0.0, 0.0, 1.0, 0.6) if planner.drafter.continues_drafts else None

    def run(name, salt, prediction=()):
        hints = {"specfleet_prediction": list(prediction)}
        params = SamplingParams(allowed_token_ids=[*range(100, 200)], seed=1, max_tokens=40, extra_args=hints)
        driven.observed.clear()
        prompt = {"prompt_token_ids": SAMPLED_PROMPT, "cache_salt": salt}
        driven.engine.add_request(str(next(driven.numbers)), prompt, params)
        while driven.engine.has_unfinished_requests() or planner._in_flight:
            planner.steer("adaptive", False, memory=True)
            for output in driven.engine.step():
                tokens = list(output.outputs[0].token_ids)
        copied = [step.accepted[0] for step in driven.observed if step.looked_up and step.accepted]
        runs[name] = {"tokens": tokens, "copied": sum(copied), "longest": max(copied, default=0)}
        return tokens

    planner.controller.plan = lambda load: Plan(BLOCK, (BLOCK,) * load.draftable, Reason.BEST, prices, costs)
    try:
        answer = run("alone", "ours")
        run("predicted", "theirs", [*answer[:12], 1, 2, 3, *answer[13:]])
        run("wrong", "a third", answer[::-1])
        run("remembered", "ours")
    finally:
        del planner.controller.plan
        driven.restart_planner(NO_LIMITS)
    return runs


def reloaded(driven, drafter, scratch):
    """Its own weights, then scrambled ones, then its own again, and then a folder that does not exist."""
    weights = load_file(drafter / "model.safetensors")
    scrambled = {
        name: each.flip(0).contiguous() if each.is_floating_point() else each
        for name, each in weights.items()
    }
    save_file(scrambled, shutil.copytree(drafter, scratch) / "model.safetensors")
    runs = [driven.generate((7, 12), 10, [2])]
    for folder in (scratch, drafter, scratch / "absent"):
        problem = driven.scheduler.planner.reload_drafter(str(folder))
        runs.append(driven.generate((7, 12), 10, [2]) | {"problem": problem})
    return runs


class Oracle(DraftSource):
    """A whole source of drafts, which knows each answer in advance."""

    def __init__(self, context, texts):
        super().__init__(context)
        self.texts = {tuple(text["prompt"]): text["output"] for text in texts}

    def replacements(self):
        return {
            each.request_id: self.texts[tuple(each.prompt_token_ids)][done : done + BLOCK]
            for each in self.scheduler.running
            if each.num_output_placeholders <= 1  # With drafts in flight, the position is not known.
            for done in [each.num_output_tokens + each.num_output_placeholders]
        }


def with_a_new_source(driven):
    planner = driven.scheduler.planner
    context = SourceContext(driven.scheduler, None, planner.drafter.allowed)
    planner._sources.append(Oracle(context, driven.generate((7, 12), 18, [0])["texts"]))
    try:
        return driven.generate((7, 12), 18, [2])
    finally:
        planner._sources.pop()


def with_odd_rows(driven, limits):
    """Trimming, lookups, a grammar and a seed. It counts the rows that MLA would give a false context."""
    ks, misread = itertools.cycle(KS), []
    builder = driven.runner.attn_groups[0][0].get_metadata_builder()

    def plan(load):
        k = next(ks)
        lengths = tuple(max(k - row % 2, 0) for row in range(load.draftable))
        return Plan(max(lengths, default=0), lengths, Reason.BEST, PRICES)

    def building(common_prefix_len, common_attn_metadata, **_):
        batch = common_attn_metadata
        decodes, *_ = split_decodes_and_prefills(batch, limits.longest_decode, require_uniform=True)
        misread.append(int((batch.seq_lens_cpu_upper_bound != batch.seq_lens)[decodes:].sum()))

    driven.restart_planner(limits)
    driven.scheduler.planner.controller.plan = plan
    spy(builder, "build", building)
    try:
        run = driven.generate((7, 12, 9), 14, ["adaptive"], lookup=True, grammar=2, seeded=TWO_WORDS)
        return run | {"misread": sum(misread)}
    finally:
        del builder.build
        driven.restart_planner(NO_LIMITS)


def as_if_mla(driven):
    mla, ignored = AttentionLimits(True, BLOCK + 1), AttentionLimits(False, BLOCK + 1)
    found = {"mla": with_odd_rows(driven, mla)}
    if driven.v2:
        found["single"] = with_odd_rows(driven, AttentionLimits())
    else:
        del driven.runner._prepare_inputs  # From here on, its backend is taken for what it is.
    found["ignored"] = with_odd_rows(driven, ignored)
    return found | {"at K=0": driven.generate((), 14, [0], seeded=TWO_WORDS)}


def profiled(driven):
    """A profile, and then answers, as on a replica that has just started."""
    planner, core = driven.scheduler.planner, driven.engine.engine_core.engine_core
    with patch.object(profile, "MAX_STEPS", 2):  # Triton's interpreter is slow.
        steps = profile_steps(core, budget_s=1000)
    left = {"requests": len(driven.scheduler.requests), "steps": sum(planner.steer(0, False).steps_by_k)}
    planner.controller.calibrate(steps)
    shapes = [step.verified for step in steps]
    return driven.generate((9, 30), 6, ["adaptive"]) | {"shapes": shapes, "left": left}


class TinyCosts(MarginalCosts):
    def chance(self, confidence):
        """A random model is never sure enough to leave the lowest band."""
        return 0.9 if confidence > 0.012 else 0.62


def by_confidence(driven):
    """At fixed costs: every draft with the text before it, and the answers of a sampled request."""
    scheduler, costs = driven.scheduler, TinyCosts((), 0.45, 0.0, 0.0, 0.0)
    scheduler.planner.controller.plan = lambda load: Plan(
        BLOCK, (BLOCK,) * load.draftable, Reason.BEST, (), costs
    )
    drafts = []

    def fetch(*arguments):
        given, read_tokens = stock_fetch(*arguments)
        texts = ((list(scheduler.requests[draft.request].all_token_ids), draft) for draft in given)
        drafts.extend(
            {"text": text, "tokens": d.tokens, "confidences": d.confidences} for text, d in texts if d.tokens
        )
        return given, read_tokens

    stock_fetch, scheduler.planner.drafter.fetch = scheduler.planner.drafter.fetch, fetch
    found = driven.generate((9, 30, 70), 16, ["adaptive"]) | {"given": list(drafts)}
    params = SamplingParams(temperature=2, allowed_token_ids=[A, B], max_tokens=4, ignore_eos=True)
    for _ in range(800):
        driven.engine.add_request(str(next(driven.numbers)), {"prompt_token_ids": SAMPLED_PROMPT}, params)
    found["sampled"] = []
    while driven.engine.has_unfinished_requests():
        found["sampled"] += [each.outputs[0].token_ids for each in driven.engine.step() if each.finished]
    return found | {"sampled_hits": sum(sum(step.accepted) for step in driven.observed[-300:])}


def hybrid(root):
    """On a CPU, linear attention needs bfloat16, and cannot cache prefixes while it speculates."""
    engine = ENGINE | {"dtype": "bfloat16", "enable_prefix_caching": False}
    return Driven(root, "mtp", model=str(root / "hybrid"), engine=engine)


def asynchronous_peagle(root):
    """As a GPU schedules V1. The CPU's platform would turn that off."""
    platform = type(current_platform)
    check = platform.check_and_update_config

    def keep_asynchronous(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    with (
        patch.object(platform, "check_and_update_config", staticmethod(keep_asynchronous)),
        patch.object(attention_limits, "ANY_LENGTHS", ()),
    ):
        return Driven(root, "peagle")


def sampled_drafts(root):
    given = speculation(root, "draft_model")["speculation"]
    return Driven(
        root, "draft_model", speculation=given | {"engine": {"draft_sample_method": "probabilistic"}}
    )


def with_a_seed(driven):
    """One sampled answer at changing K and at K=0, with options that depend on the tokens before."""
    options = {"temperature": 1, "frequency_penalty": 0.2, "min_tokens": 9, "min_p": 0.02}
    return [driven.generate((9,), 14, ks, seeded=options) for ks in (KS, [0])]


def candidate_head(folder, root):
    return Driven(
        root, "dflash", speculation={"method": "dflash", "drafter": str(root / folder), "max_k": BLOCK}
    )


VARIANTS = {"hybrid": hybrid, "asynchronous_peagle": asynchronous_peagle, "sampled_drafts": sampled_drafts}
VARIANTS |= {name: functools.partial(candidate_head, folder) for name, folder in CANDIDATE_HEADS.items()}


def report(root, name, reports):
    driven = VARIANTS[name](root) if name in VARIANTS else Driven(root, name)
    try:
        allowed = driven.scheduler.planner.drafter.allowed
        found = {
            "profiled": profiled(driven) if name == ("eagle3" if driven.v2 else "draft_model") else None,
            "v2": driven.v2,
            "asynchronous": driven.asynchronous,
            "equal_drafts": allowed.equal_drafts,
            "odd": as_if_mla(driven) if driven.asynchronous and "eagle" in name else None,
            "jumping": driven.generate((9, 30, 70), 16, KS),
            "lookup": with_lookup(driven) if allowed.replacements else None,
            "new source": with_a_new_source(driven) if name == "eagle3" else None,
            "seeded": with_a_seed(driven),
            "adaptive": driven.generate((70,), 5, ["adaptive"]),
        }
        if isinstance(driven.scheduler.planner.drafter, DraftLoopSource):
            found["confident"] = by_confidence(driven)
        if name == ("eagle3" if driven.v2 else "draft_model"):
            found["known"] = with_known_answers(driven)
        if name in ("eagle3", "dflash", "draft_model"):
            found["reloaded"] = reloaded(driven, root / FOLDERS[name][1], reports / name)
        return found
    finally:
        driven.engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


if __name__ == "__main__":
    checkpoints, reports, *methods = sys.argv[1:]
    registry._run_in_subprocess = lambda inspect: inspect()  # A process for each architecture takes 10 s.
    # It fails when it runs twice in a process.
    current_platform.register_triton_kernel_overrides = functools.cache(
        current_platform.register_triton_kernel_overrides
    )
    allow_options_with_drafts()
    for name in methods:
        try:
            found = report(Path(checkpoints), name, Path(reports))
        except Exception:
            found = {"error": traceback.format_exc()}
        Path(reports, f"{name}.json").write_text(json.dumps(found))
    os._exit(0)
