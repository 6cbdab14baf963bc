"""Speculation changes no output: on both model runners and across two ranks, with tiny float32 models."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chances import pearson_p
from tests.endpoint import ONE_THREAD, plain_vllm, runs_long_tests, serving
from tests.heads import build_heads, own_choices, speculation
from tests.models import TINY_CONTEXT, TINY_DRAFTER_CONTEXT
from tests.parity import (
    COMPLETIONS,
    ENGINE,
    MAX_K,
    assert_drafts_share_the_noise,
    assert_every_option_in_a_crowd,
    assert_seeded_text_is_plain_vllms,
    assert_the_targets_distribution,
    exact_chances,
    k_held,
    outcome,
    outcomes,
    text,
)
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = pytest.mark.engine

SETUPS = {"v1": {}, "v2": {"env": V2_ENV}, "tp2": {"tensor_parallel": 2}, "ngram": {}}
LONG = pytest.mark.long
DRAFTED = ["v1", "v2", "tp2"]
ALWAYS = ("v1", "v2", "tp2")  # The others start only for `long` tests.


def cases(names, always=("v1", "v2")):
    return [pytest.param(name, marks=() if name in always else pytest.mark.long) for name in names]


@pytest.fixture(scope="module")
def plain(tiny):
    with plain_vllm(tiny / "target") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def plain_for(tiny, plain):
    """The two runners draw different noise from a seed."""
    with plain_vllm(tiny / "target", V2_ENV) as v2:
        yield lambda name: v2 if name == "v2" else plain


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    return build_heads(tmp_path_factory.mktemp("heads"), tiny / "target")


@pytest.fixture(scope="module")
def cache_root(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def fleet(tiny, heads, cache_root, request):
    models = []
    for name, setup in SETUPS.items():
        source = {"method": "ngram"} if name == "ngram" else {"drafter": str(tiny / "drafter")}
        common = {"name": name, "model": str(tiny / "target"), "accelerator": "cpu", "engine": ENGINE}
        models.append(common | setup | {"speculation": {"max_k": MAX_K, **source}})
    models.append({"name": "eagle3", "accelerator": "cpu", "engine": ENGINE} | speculation(heads, "eagle3"))
    models[0]["aliases"] = ["old/name"]
    wants_all = runs_long_tests(request)
    env = ONE_THREAD | {"SPECFLEET_PROFILE_SECONDS": "3", "VLLM_CACHE_ROOT": str(cache_root)}
    models = [each | {"env": env | each.get("env", {})} for each in models]
    with serving(*(each for each in models if wants_all or each["name"] in ALWAYS)) as endpoint:
        yield endpoint


@pytest.fixture(params=cases(SETUPS))
def ours(fleet, request):
    return fleet.named(request.param)


def test_each_engine_has_timed_its_steps_before_it_serves(fleet, cache_root):
    profiles = [json.loads(file.read_text()) for file in cache_root.glob("specfleet_profiles/*")]
    assert len(profiles) >= len(ALWAYS)
    assert all(any(step["verified"] for step in steps) for steps in profiles)


@pytest.mark.parametrize("name", DRAFTED)
def test_each_setup_has_the_runner_it_is_meant_to_test(fleet, name):
    assert fleet.named(name).replica()["runner"] == (
        "V2, asynchronous" if name == "v2" else "V1, synchronous"
    )
    if name == "tp2":
        assert sum("Worker_TP" in process.name() for process in fleet.server.processes()) == 2


@pytest.mark.parametrize("name", cases(SETUPS, ALWAYS))
@pytest.mark.parametrize("k", [0, 3, "adaptive", "jumping"])
def test_greedy_output_is_plain_vllms(fleet, plain, name, k):
    ours = fleet.named(name)
    requests = [{"prompt": text(n, 12) * 2, "temperature": 0, "max_tokens": 30 + 5 * n} for n in range(3)]
    with ours.counting() as counts, k_held(ours, k):
        assert outcomes(ours, requests) == outcomes(plain, requests)
    used = [k for k, steps in enumerate(counts["steps_by_k"]) if steps]
    if k == "jumping":
        assert len(used) >= 3
    elif k != "adaptive":
        assert used == [k]
    if k == 3 and ours.model in DRAFTED:
        assert 0 < counts["accepted_tokens"][2] < counts["drafted_tokens"][2]


@pytest.mark.long
@pytest.mark.parametrize("k", [3, "adaptive", "jumping"])
def test_a_head_leaves_greedy_output_the_targets_own(fleet, heads, k):
    """In a crowd that is preempted, beside sampled requests. `engine/test_methods.py` has the other heads."""
    ours, rng = fleet.named("eagle3"), random.Random(k)
    prompts = [rng.choices(range(250), k=rng.randint(40, 120)) for _ in range(8)]
    requests = [{"prompt": prompt, "temperature": 0, "max_tokens": 60} for prompt in prompts]
    sampled = [{"prompt": text(n, 30), "temperature": 1, "top_k": 2, "max_tokens": 60} for n in range(2)]
    with ours.counting() as counts, k_held(ours, k):
        outputs = [choices[0][0] for choices, _ in outcomes(ours, requests + sampled)[: len(requests)]]
    assert outputs == [
        tokens for tokens, _ in own_choices(heads / "llama", zip(prompts, outputs, strict=True))
    ]
    assert 0 < counts["accepted_tokens"][0] < counts["drafted_tokens"][0]
    if k == "jumping":
        assert sum(map(bool, counts["steps_by_k"])) >= 3


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("v1", 200),
        ("v2", 12),
        ("tp2", 12),
        *(pytest.param(name, 200, marks=LONG) for name in ("v2", "ngram")),
    ],
)
@pytest.mark.parametrize("k", [0, 3, "adaptive"])
def test_seeded_text_is_plain_vllms_on_the_same_runner(fleet, plain_for, name, count, k):
    assert_seeded_text_is_plain_vllms(fleet.named(name), plain_for(name), k, count)


def test_an_alias_gets_the_answer_of_its_model(fleet):
    request = {"prompt": "a", "temperature": 0, "max_tokens": 4}
    assert outcome(fleet.named("old/name"), **request) == outcome(fleet.named("v1"), **request)


def test_our_own_loop_shares_the_targets_noise(fleet):
    assert_drafts_share_the_noise(fleet.named("v1"))


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_logprobs_of_chosen_tokens_are_plain_vllms_and_leave_a_neighbours_alone(fleet, plain, name):
    def logprobs(endpoint, **options):
        request = {
            "prompt": text(6, 12),
            "temperature": 0,
            "max_tokens": 12,
            "return_tokens_as_token_ids": True,
        }
        return endpoint.ask(COMPLETIONS, **request, **options)["choices"][0]["logprobs"]["top_logprobs"]

    ours, asked = fleet.named(name), [{"logprobs": 2, "logprob_token_ids": [5, 9]}, {"logprobs": 4}] * 2
    with ours.counting() as counts, k_held(ours, 3), ThreadPoolExecutor(len(asked)) as pool:
        answers = list(pool.map(lambda options: logprobs(ours, **options), asked))
    assert counts["accepted_tokens"][0] > 0
    assert all({"token_id:5", "token_id:9"} <= set(position) for position in answers[0])
    for options, answer in zip(asked, answers, strict=True):
        assert answer == [pytest.approx(each, abs=1e-3) for each in logprobs(plain, **options)]


def test_a_seed_that_its_choices_would_overflow_is_refused(fleet):
    assert fleet.named("v1").ask(COMPLETIONS, prompt="a", seed=2**63 - 1, max_tokens=4)
    refused = fleet.named("v2").post(COMPLETIONS, prompt="a", seed=2**63 - 1, n=2)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "seed")


@pytest.mark.parametrize(("name", "samples"), [("v1", 2400), ("v2", 208)])
def test_sampled_output_keeps_the_targets_distribution(fleet, tiny, name, samples):
    assert_the_targets_distribution(fleet.named(name), tiny, samples)


def test_a_prompt_beyond_the_drafter_is_answered_and_one_beyond_the_target_is_refused(ours, plain):
    lengths = (10, TINY_DRAFTER_CONTEXT - 8, TINY_DRAFTER_CONTEXT + 20, TINY_CONTEXT - 16)
    requests = [
        {"prompt": text(n, n), "temperature": 0, "max_tokens": 16, "ignore_eos": True} for n in lengths
    ]
    with k_held(ours, MAX_K):
        assert outcomes(ours, requests) == outcomes(plain, requests)
        for stream in (False, True):
            refused = ours.post(COMPLETIONS, prompt=text(0, TINY_CONTEXT + 1), stream=stream)
            assert refused.status_code == 400
            assert str(TINY_CONTEXT) in refused.json()["error"]["message"]
        with ours.counting() as counts:
            assert outcome(ours, **requests[0]) == outcome(plain, **requests[0])
    assert counts["steps_by_k"][MAX_K] > 0


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_a_request_beyond_the_drafter_gets_no_junk_drafts(fleet, name):
    ours = fleet.named(name)
    with ours.counting() as counts, k_held(ours, MAX_K):
        outcome(ours, prompt=text(5, TINY_DRAFTER_CONTEXT + 5), temperature=0, max_tokens=6)
    assert sum(counts["drafted_tokens"]) == 0


@pytest.mark.parametrize("name", cases(DRAFTED))
def test_a_drafter_that_slept_through_a_cached_prefix_drafts_as_if_it_had_not(fleet, name):
    """The salt decides whether the prefix is found in the cache."""
    ours = fleet.named(name)
    request = {"prompt": text(9, 100), "temperature": 0, "max_tokens": 30, "ignore_eos": True}
    with k_held(ours, 0):
        outcome(ours, **request | {"max_tokens": 1}, cache_salt="asleep")
    with k_held(ours, 3):
        with ours.counting() as awake:
            outcome(ours, **request, cache_salt="awake")
        hits = ours.metric("vllm:prefix_cache_hits_total")
        with ours.counting() as caught_up:
            outcome(ours, **request, cache_salt="asleep")
    assert ours.metric("vllm:prefix_cache_hits_total") == hits + 96
    assert caught_up["accepted_tokens"] == awake["accepted_tokens"]
    assert sum(awake["accepted_tokens"]) > 10


@pytest.mark.parametrize("name", cases(DRAFTED))
def test_repeats_are_looked_up_and_the_output_stays_plain_vllms(fleet, plain, name):
    ours = fleet.named(name)
    repetitive = {"temperature": 0, "max_tokens": 60, "allowed_token_ids": [50, 51]}
    with ours.counting() as counts, k_held(ours, "adaptive"):
        for penalty in (0, 0.1):  # A growing penalty breaks the repeats now and then.
            requests = [repetitive | {"prompt": text(n, 20), "frequency_penalty": penalty} for n in range(2)]
            assert outcomes(ours, requests) == outcomes(plain, requests)
    assert counts["lookup_tokens"] > counts["lookup_accepted_tokens"] > 30


def test_looked_up_drafts_keep_the_targets_distribution(fleet, tiny):
    """The drafter does not know which tokens are allowed, so lookup takes its place."""
    ours, prompt, allowed, samples = fleet.named("v1"), [50, 51, 51, 50, 50, 51] * 2, [50, 51], 1600
    request = {"prompt": prompt, "temperature": 2, "max_tokens": 4, "n": 8, "allowed_token_ids": allowed}
    with ours.counting() as counts, k_held(ours, "adaptive"):
        seen = Counter(tuple(ids) for _ in range(samples // 8) for ids, _, _ in outcome(ours, **request)[0])
    assert counts["lookup_tokens"] > counts["lookup_accepted_tokens"] > 100

    def p_value(temperature):
        chances = exact_chances(tiny / "target", prompt, 4, temperature, 2, allowed)
        return pearson_p([seen[ids] for ids in chances], [samples * p for p in chances.values()])

    assert p_value(2) > 1e-4 > p_value(1)


@pytest.mark.parametrize(("seed", "k"), [(1, "jumping"), (2, "adaptive")])
def test_every_option_in_one_crowded_batch(ours, plain_for, seed, k):
    counters = ("vllm:num_preemptions_total", "vllm:prefix_cache_hits_total")
    before = [ours.metric(name) for name in counters]
    assert_every_option_in_a_crowd(ours, plain_for(ours.model), seed, k)
    assert all(ours.metric(name) > old for name, old in zip(counters, before, strict=True))
