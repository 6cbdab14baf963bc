"""Ways to show that an endpoint's output is its target's own."""

import contextlib
import functools
import itertools
import json
import random
import string
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.chances import pearson_p
from tests.endpoint import eventually

COMPLETIONS = "/v1/completions"
MAX_K = 4
# Small steps and few blocks, so that prefills are chunked and requests are preempted.
ENGINE = {"dtype": "float32", "block_size": 32, "max_num_batched_tokens": 96, "max_num_seqs": 16}
ENGINE |= {"kv_cache_memory_bytes": "16M", "num_gpu_blocks_override": 20}


def text(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=length))


def outcome(endpoint, **request):
    answer = endpoint.ask(COMPLETIONS, return_token_ids=True, **request)
    choices = [(choice["token_ids"], choice["text"], choice["finish_reason"]) for choice in answer["choices"]]
    return choices, answer["usage"]


def outcomes(endpoint, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: outcome(endpoint, **request), requests))


@contextlib.contextmanager
def k_held(endpoint, k):
    """Holds K at a value, or keeps it jumping."""
    if k != "jumping":
        endpoint.set_k(k)
        yield
        return
    done = threading.Event()

    def jump():
        for k in itertools.cycle((MAX_K, 0, 2, MAX_K, 1, 0, 3)):
            endpoint.set_k(k)
            if done.wait(0.005):
                return

    with ThreadPoolExecutor(1) as pool:
        jumping = pool.submit(jump)
        try:
            yield
        finally:
            done.set()
    jumping.result()


def exact_chances(folder, prompt_ids, tokens, temperature, top_k, allowed=None):
    """The chance of every continuation, from Transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    model, chances = AutoModelForCausalLM.from_pretrained(folder), {(): 1.0}
    for _ in range(tokens):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt_ids, *start] for start in chances])).logits[:, -1]
        if allowed:
            logits[:, allowed] += 100
        best = logits.topk(top_k)
        shares = (best.values.double() / temperature).softmax(-1)
        chances = {
            (*start, token): chance * share
            for (start, chance), ids, row in zip(chances.items(), best.indices, shares, strict=True)
            for token, share in zip(ids.tolist(), row.tolist(), strict=True)
        }
    return chances


def assert_the_targets_distribution(ours, tiny, samples):
    prompt = [10, 20, 30]
    request = {"prompt": prompt, "temperature": 0.9, "top_k": 2, "max_tokens": 3, "n": 16, "ignore_eos": True}
    with ours.counting() as counts, k_held(ours, 2):
        seen = Counter(tuple(ids) for _ in range(samples // 16) for ids, _, _ in outcome(ours, **request)[0])
    assert 0 < counts["accepted_tokens"][0] < counts["drafted_tokens"][0]

    def p_value(temperature):
        chances = exact_chances(tiny / "target", prompt, 3, temperature, top_k=2)
        assert set(seen) <= set(chances)
        return pearson_p([seen[ids] for ids in chances], [samples * p for p in chances.values()])

    assert p_value(0.9) > 1e-4
    # Too much trust in greedy drafts would look like a lower temperature. The samples can tell.
    assert p_value(0.2) < 1e-4


SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
GREEDY_OPTIONS = [
    {},
    {"presence_penalty": 0.8, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.4},
    {"min_tokens": 8, "stop_token_ids": list(range(0, 256, 5))},
    {"stop": ["e", "t"]},
    {"allowed_token_ids": list(range(30, 90))},
    {"bad_words": ["a", "e"]},
    {"logit_bias": {"40": 4, "41": -100}},
    {"logprobs": 3},
    {"logprobs": 1, "echo": True},
    {"structured_outputs": {"regex": "[a-m]{6} [0-9]{4}"}},
    {"structured_outputs": {"json": SCHEMA | {"additionalProperties": False}}},
]
SAMPLED_OPTIONS = [
    {},
    {"top_k": 5},
    {"top_p": 0.6},
    {"top_k": 9, "top_p": 0.8},
    {"n": 2},
    {"seed": 3, "top_k": 20},
]


def assert_every_option_in_a_crowd(ours, plain, seed, k):
    """Aborts, preemption, chunked prefills and prefix hits."""
    rng, shared = random.Random(seed), text(seed, 64)

    def request(temperature, options):
        prompt = rng.choice(("", shared)) + text(rng.random(), rng.randint(5, 60))
        return {"prompt": prompt, "temperature": temperature, "max_tokens": rng.randint(12, 30), **options}

    requests = [request(0, options) for options in GREEDY_OPTIONS]
    requests += [request(0.9, options) for options in SAMPLED_OPTIONS]
    requests += [request(0.7, options) for options in rng.sample(GREEDY_OPTIONS, 3)]
    rng.shuffle(requests)
    abandoned = [request(temperature, {"max_tokens": 100, "ignore_eos": True}) for temperature in (0, 1, 1)]

    def abandon(request):
        with ours.stream(COMPLETIONS, **request) as chunks:
            next(chunks)

    with k_held(ours, k), ThreadPoolExecutor(len(abandoned)) as pool:
        leaving = pool.map(abandon, abandoned)
        answers = outcomes(ours, requests)
        list(leaving)

    for asked, answer in zip(requests, answers, strict=True):
        if asked["temperature"] == 0 or "seed" in asked:
            assert answer == outcome(plain, **asked), asked
        for _, output, finish in answer[0]:
            if "json" in asked.get("structured_outputs", ()) and finish != "length":
                assert json.loads(output).keys() == {"ok"}
    eventually(lambda: ours.replica()["traffic"]["kv_use"] == 0)


def seeded_requests(count):
    """Sampled requests, each with its own seed and a mixture of options. The first few have every option."""
    cuts = [{}, {"top_k": 7}, {"top_p": 0.7}, {"min_p": 0.2}, {"n": 2}]
    options = [each for each in GREEDY_OPTIONS if "echo" not in each]
    requests = []
    for number in range(count):
        rng = random.Random(number)
        request = {"prompt": text(number, rng.randint(5, 110)), "max_tokens": rng.randint(8, 16)}
        request |= {"seed": rng.randrange(-(2**62), 2**62), "temperature": rng.choice((0.3, 0.7, 1, 1.3))}
        if number >= len(options):
            request |= rng.choice(options[:3] + options[7:9])
        requests.append(request | cuts[number % len(cuts)] | options[number % len(options)])
    return requests


def in_batches(endpoint, requests, sizes):
    """The outcomes, with the next of `sizes` requests in flight at a time."""
    left, sizes, found = iter(requests), itertools.cycle(sizes), []
    while batch := list(itertools.islice(left, next(sizes))):
        found += outcomes(endpoint, batch)
    return found


@functools.cache
def plain_seeded_outcomes(plain, count):
    """Few at a time: stock vLLM on a CPU dies if it has to split a seeded prompt."""
    return in_batches(plain, seeded_requests(count), [8])


def assert_seeded_text_is_plain_vllms(ours, plain, k, count):
    with ours.counting() as counts, k_held(ours, k):
        assert in_batches(ours, seeded_requests(count), [12, 1, 5]) == plain_seeded_outcomes(plain, count)
    if k not in (0, "adaptive"):
        assert 0 < sum(counts["accepted_tokens"]) < sum(counts["drafted_tokens"])


def assert_drafts_share_the_noise(ours):
    """The tiny target is so unsure that a greedy draft is right less than one time in four."""
    for seed in ({"seed": 11}, {}):
        with ours.counting() as counts, k_held(ours, 3):
            outcome(
                ours, prompt=text(4, 20), temperature=0.4, top_k=12, max_tokens=60, ignore_eos=True, **seed
            )
        assert counts["accepted_tokens"][0] > 0.5 * counts["drafted_tokens"][0]
