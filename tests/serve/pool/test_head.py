"""An EAGLE-3 head in a pool of two ranks, fed hidden states by both runners, on real Ray."""

import random

import pytest

from tests.endpoint import eventually, serving
from tests.heads import A, B, build_heads, own_choices, speculation
from tests.parity import ENGINE, k_held, outcome, outcomes, text
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = [pytest.mark.engine, pytest.mark.long]

SETUPS = {"tp2": {"tensor_parallel": 2}, "v2": {"env": V2_ENV}}
POOL = {"tensor_parallel": 2, "engine": {"kv_cache_memory_bytes": "16M", "max_num_batched_tokens": 128}}


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    return build_heads(tmp_path_factory.mktemp("heads"), tiny / "target")


@pytest.fixture(scope="module")
def fleet(heads):
    colocated = {"name": "colocated", "accelerator": "cpu", "engine": ENGINE} | speculation(heads, "eagle3")
    separate = colocated | {"speculation": colocated["speculation"] | {"placement": "separate", "pool": POOL}}
    with serving(
        colocated, *(separate | setup | {"name": name} for name, setup in SETUPS.items())
    ) as endpoint:
        eventually(lambda: all(endpoint.named(name).link()["connected"] for name in SETUPS))
        yield endpoint


@pytest.mark.parametrize(("name", "k"), [("tp2", 3), ("tp2", "adaptive"), ("tp2", "jumping"), ("v2", 3)])
def test_greedy_output_is_the_targets_own(fleet, heads, name, k):
    """In a crowd, with chunked prefills, beside a sampled request."""
    ours, rng = fleet.named(name), random.Random(k)
    crowd, tokens = (3, 20) if name == "v2" else (8, 60)
    prompts = [rng.choices(range(250), k=rng.randint(40, 120)) for _ in range(crowd)]
    requests = [{"prompt": prompt, "temperature": 0, "max_tokens": tokens} for prompt in prompts]
    sampled = {"prompt": text(0, 30), "temperature": 1, "top_k": 2, "max_tokens": tokens}
    with ours.counting() as counts, k_held(ours, k):
        outputs = [choices[0][0] for choices, _ in outcomes(ours, [*requests, sampled])[:-1]]
    assert outputs == [ids for ids, _ in own_choices(heads / "llama", zip(prompts, outputs, strict=True))]
    if k == 3:
        assert 0 < counts["accepted_tokens"][0] < counts["drafted_tokens"][0]
    assert ours.link()["connected"]
    eventually(lambda: [replica["load"]["requests"] for replica in ours.pool()] == [0])


@pytest.mark.parametrize("name", SETUPS)
def test_it_drafts_what_it_would_beside_its_target(fleet, name):
    """The same drafts are accepted, step by step, only if every hidden state has reached its place."""

    def runs(endpoint, salt):
        request = {"prompt": text(5, 110), "temperature": 0, "max_tokens": 50, "cache_salt": salt}
        request |= {"allowed_token_ids": [A, B], "frequency_penalty": 2}  # Keeps the text changing.
        with endpoint.counting() as counts, k_held(endpoint, 3):
            outcome(endpoint, **request)
        return counts["accepted_tokens"][:3] + counts["drafted_tokens"][:1]

    expected = runs(fleet.named("colocated"), name)
    assert min(expected) > 0
    # A pool stops drafting at max_tokens. On a busy machine it may also be late, so it gets further tries.
    tries = (runs(fleet.named(name), f"try {n}") for n in range(8))
    assert any(found == pytest.approx(expected, abs=1) for found in tries)
