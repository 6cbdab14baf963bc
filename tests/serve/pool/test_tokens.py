"""A draft model in a pool, shared by targets on both runners and at TP 2, on real Ray."""

import contextlib
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve.pool.process import PROCESS_NAME
from tests.endpoint import eventually, plain_vllm, runs_long_tests, serving
from tests.models import TINY_DRAFTER_CONTEXT
from tests.parity import (
    COMPLETIONS,
    ENGINE,
    MAX_K,
    assert_drafts_share_the_noise,
    assert_every_option_in_a_crowd,
    assert_seeded_text_is_plain_vllms,
    assert_the_targets_distribution,
    k_held,
    outcome,
    outcomes,
    text,
)
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = pytest.mark.engine

SETUPS = {"v1": {}, "tp2": {"tensor_parallel": 2}, "v2": {"env": V2_ENV}}
POOL = {"engine": {"kv_cache_memory_bytes": "16M", "block_size": 32}}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def plain(tiny):
    with plain_vllm(tiny / "target") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def plain_for(tiny, plain, request):
    """The two runners draw different noise from a seed."""
    with plain_vllm(tiny / "target", V2_ENV) if runs_long_tests(request) else contextlib.nullcontext() as v2:
        yield lambda name: v2 if name == "v2" else plain


@pytest.fixture(scope="module")
def fleet(tiny, request):
    """Unless `long` tests run, it has one target."""
    names = SETUPS if runs_long_tests(request) else ["v1"]
    speculation = {"drafter": str(tiny / "drafter"), "max_k": MAX_K, "placement": "separate", "pool": POOL}
    common = {
        "model": str(tiny / "target"),
        "accelerator": "cpu",
        "engine": ENGINE,
        "speculation": speculation,
    }
    with serving(*(common | SETUPS[name] | {"name": name} for name in names)) as endpoint:
        eventually(lambda: all(endpoint.named(name).link()["connected"] for name in names))
        yield endpoint


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def the_pool(fleet):
    (process,) = (each for each in fleet.server.processes() if PROCESS_NAME[:8] in each.name())
    return process


def accepts_drafts(ours):
    with ours.counting() as counts, k_held(ours, 3):
        outcome(ours, prompt=text(0, 20), max_tokens=20, **GREEDY)
    return counts["accepted_tokens"][0] > 0


@pytest.mark.long
def test_the_targets_share_one_pool_on_loopback(fleet):
    eventually(lambda: [replica["load"]["targets"] for replica in fleet.pool()] == [len(SETUPS)])
    assert {fleet.named(name).pool()[0]["replica"] for name in SETUPS} == {fleet.pool()[0]["replica"]}
    assert fleet.named("v2").replica()["runner"] == "V2, synchronous"
    port = fleet.pool()[0]["load"]["port"]
    assert {each.laddr.ip for each in the_pool(fleet).net_connections() if each.laddr.port == port} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize("name", ["v1", long("tp2"), long("v2")])
@pytest.mark.parametrize("k", [3, "adaptive", "jumping"])
def test_greedy_output_is_plain_vllms(fleet, plain, name, k):
    ours = fleet.named(name)
    requests = [{"prompt": text(n, 12) * 2, "max_tokens": 30 + 5 * n, **GREEDY} for n in range(3)]
    with ours.counting() as counts, k_held(ours, k):
        assert outcomes(ours, requests) == outcomes(plain, requests)
    if k == 3:
        assert 0 < counts["accepted_tokens"][2] < counts["drafted_tokens"][2]


@pytest.mark.parametrize("name", ["v1", long("v2")])
def test_the_pool_shares_the_targets_noise_and_seeded_text_is_plain_vllms(fleet, plain_for, name):
    assert_drafts_share_the_noise(fleet.named(name))
    assert_seeded_text_is_plain_vllms(fleet.named(name), plain_for(name), 3, 24)


@pytest.mark.long
def test_sampled_output_keeps_the_targets_distribution(fleet, tiny):
    assert_the_targets_distribution(fleet.named("v1"), tiny, 2400)


@pytest.mark.parametrize(
    ("name", "k"), [("v1", "jumping"), long("v1", "adaptive"), long("tp2", 3), long("v2", 3)]
)
def test_every_option_in_one_crowded_batch_and_the_pool_frees_them_all(fleet, plain_for, name, k):
    """Some of the clients disconnect in mid-stream."""
    assert_every_option_in_a_crowd(fleet.named(name), plain_for(name), 1, k)
    eventually(
        lambda: [(each["load"]["requests"], each["load"]["kv_use"]) for each in fleet.pool()] == [(0, 0)]
    )


def test_a_text_that_outgrows_the_drafter_goes_on_without_it(fleet, plain):
    ours = fleet.named("v1")
    request = {"prompt": text(3, TINY_DRAFTER_CONTEXT - 20), "max_tokens": 40, **GREEDY}
    with k_held(ours, MAX_K):
        assert outcome(ours, **request) == outcome(plain, **request)
    assert ours.link()["connected"]


@pytest.mark.long
def test_the_pool_drafts_ahead_and_its_work_is_in_the_metrics(fleet):
    """V2 is slow enough here for the pool to be ready every time that it has guessed the outcome."""
    ours = fleet.named("v2")
    before = ours.link()
    assert accepts_drafts(ours)
    drafts, prepared = (ours.link()[key] - before[key] for key in ("drafts", "prepared_drafts"))
    assert prepared > drafts / 2
    for name in ("connected", "replicas", "targets", "round_trip_seconds_sum", "run_ahead_hits_total"):
        assert ours.metric(f"specfleet_pool_{name}") > 0
    assert ours.metric("specfleet_pool_preparing_seconds_total") > 0


@pytest.mark.long
def test_no_request_fails_while_the_pool_is_frozen_killed_and_restarted(fleet, plain):
    both = [fleet.named("v1"), fleet.named("tp2")]
    request = {"prompt": text(4, 20), "max_tokens": 120, **GREEDY}
    expected = outcome(plain, **request)[0][0][1]

    def disturbed(disturb):
        """Each target is in mid-stream when it happens."""
        with both[0].stream(COMPLETIONS, **request) as one, both[1].stream(COMPLETIONS, **request) as other:
            begun = [list(itertools.islice(chunks, 2)) for chunks in (one, other)]
            disturb()
            for first, rest in zip(begun, (one, other), strict=True):
                assert "".join(chunk["choices"][0]["text"] for chunk in (*first, *rest)) == expected

    for ours in both:
        eventually(lambda ours=ours: accepts_drafts(ours))
    pool, misses = the_pool(fleet), both[0].link()["deadline_misses"]
    try:
        disturbed(lambda: pool.send_signal(signal.SIGSTOP))
        assert not accepts_drafts(both[0])
        assert 0 < both[0].link()["deadline_misses"] - misses <= 3
    finally:
        pool.send_signal(signal.SIGCONT)
    for ours in both:
        eventually(lambda ours=ours: accepts_drafts(ours))

    disturbed(pool.kill)
    eventually(lambda: not accepts_drafts(both[0]) and not both[0].link()["connected"])
    assert both[0].speculation()["k"] == 0
    assert "has lost its pool" in both[0].replica()["warnings"][0]

    def stream_until_it_is_back(ours):
        deadline = time.monotonic() + 300
        while not ours.link()["connected"] or the_pool(fleet) == pool:
            assert outcome(ours, **request)[0][0][1] == expected
            assert time.monotonic() < deadline
            time.sleep(1)
        eventually(lambda: accepts_drafts(ours))

    assert not accepts_drafts(both[1])
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(stream_until_it_is_back, both))
    assert both[0].replica()["warnings"] == []
