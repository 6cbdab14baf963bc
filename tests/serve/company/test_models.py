"""Adapters, embeddings and reranking give what plain vLLM gives."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from serve.gateway.request_fields import MODEL_ROUTES
from tests.endpoint import ONE_THREAD, plain_vllm, serving
from tests.heads import build_heads, speculation
from tests.models import EMBEDDER, RERANKER, adapters_for, folder
from tests.parity import COMPLETIONS, ENGINE, outcome, text
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = pytest.mark.engine

NAMES = ("chat", "mild", "wild")
SENTENCES = ["Paris is the capital of France.", "Bread is made of flour.", "a " * 200]


@pytest.fixture
def client(fleet):
    return openai.OpenAI(base_url=f"{fleet.server.url}/v1", api_key="skapp", max_retries=0)


def in_one_batch(endpoint, names=NAMES):
    asked = [(name, text(seed, 20)) for name in names for seed in range(3)]
    options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    with ThreadPoolExecutor(len(asked)) as pool:
        return list(pool.map(lambda each: outcome(endpoint.named(each[0]), prompt=each[1], **options), asked))


def plain_adapters(tuned):
    """One name at a time, since on a CPU plain vLLM gives the base an adapter that shares its batch."""
    with plain_vllm(tuned["model"], **tuned["engine"]) as plain:
        return [each for name in ("plain", *NAMES[1:]) for each in in_one_batch(plain, [name])]


def test_adapters_in_one_batch_answer_as_alone_at_k_0_and_their_acceptance_is_learned_apart(fleet, client):
    fleet.set_k(0)
    undrafted = [each for name in NAMES for each in in_one_batch(fleet, [name])]
    fleet.set_k(3)
    assert in_one_batch(fleet) == undrafted
    assert len({str(each) for each in undrafted}) > 2 * len(undrafted) // 3
    state = fleet.speculation()
    mild, wild = (state["acceptance_by_adapter"][name][0] for name in NAMES[1:])
    assert min(state["acceptance"][0], mild) > wild + 0.3
    listed = {model.id: getattr(model, "parent", None) for model in client.models.list()}
    assert listed == {"chat": None, "mild": "chat", "wild": "chat", "embed": None, "rank": None}


@pytest.mark.long
def test_two_adapters_and_their_base_in_one_batch_are_plain_vllms(fleet, tuned):
    fleet.set_k(3)
    assert in_one_batch(fleet) == plain_adapters(tuned)


def test_embeddings_are_pooled_as_the_checkpoint_says(client):
    import torch
    from transformers import AutoModel, AutoTokenizer

    answer = client.embeddings.create(model="embed", input=SENTENCES)
    model, tokenizer = (kind.from_pretrained(folder(EMBEDDER)) for kind in (AutoModel, AutoTokenizer))
    for sentence, got in zip(SENTENCES, answer.data, strict=True):
        with torch.no_grad():
            mean = model(**tokenizer(sentence, return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(got.embedding, mean / mean.norm(), atol=1e-5)
    assert answer.usage.prompt_tokens == sum(map(len, tokenizer(SENTENCES)["input_ids"]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "checkpoint", "path", "body"),
    [
        ("embed", EMBEDDER, "/v1/embeddings", {"input": SENTENCES}),
        ("rank", RERANKER, "/v1/score", {"queries": "What is bread?", "documents": SENTENCES}),
    ],
)
def test_embeddings_and_scores_are_plain_vllms(fleet, name, checkpoint, path, body):
    def numbers(endpoint):
        return [each.get("embedding") or each["score"] for each in endpoint.ask(path, **body)["data"]]

    with plain_vllm(checkpoint) as plain:
        np.testing.assert_allclose(numbers(fleet.named(name)), numbers(plain), atol=1e-6)


def test_a_reranker_puts_the_answer_first(fleet):
    results = fleet.named("rank").ask("/v1/rerank", query="What is bread?", documents=SENTENCES)["results"]
    assert results[0]["index"] == 1


@pytest.mark.parametrize("name", ["chat", "embed", "rank"])
def test_no_route_fails_on_a_model_that_it_does_not_suit(fleet, name):
    bodies = [
        {"input": "hi", "max_output_tokens": 1},
        {"input": [[]]},
        {"input": "a " * 9000},
        {"input": [-1]},
        {"prompt": "hi", "max_tokens": 1},
        {"prompt": ["once", "upon a"], "max_tokens": 1, "prompt_logprobs": 1},
        {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
        {"query": "hi", "documents": ["a", "b"]},
        {"query": "hi", "documents": []},
        {"queries": ["a", "b"], "documents": ["a", "b", "c"]},
        {"texts": ["hi"]},
    ]
    answers = {
        (path, str(body)[:60]): fleet.named(name).post(path, **body)
        for path in MODEL_ROUTES
        for body in bodies
    }
    assert {key: each.text[:200] for key, each in answers.items() if each.status_code >= 500} == {}


def test_a_route_that_a_model_lacks_is_named(client):
    with pytest.raises(openai.NotFoundError, match="does not serve /v1/embeddings"):
        client.embeddings.create(model="chat", input="hi")


@pytest.mark.long
def test_adapters_on_v2_with_a_head_and_asynchronous_scheduling_are_plain_vllms(tiny, tmp_path):
    model = speculation(build_heads(tmp_path, tiny / "target"), "eagle3")
    model["speculation"] |= {"k": 3, "max_k": 3}
    model |= {
        "name": "chat",
        "engine": ENGINE | adapters_for(Path(model["model"])),
        "env": ONE_THREAD | V2_ENV,
    }

    def logprobs(endpoint, name):
        """The tiny target has two words, so its text alone would hide a wrong adapter."""
        answer = endpoint.named(name).ask(
            COMPLETIONS, prompt="once", max_tokens=24, temperature=0, logprobs=0
        )
        return answer["choices"][0]["logprobs"]["token_logprobs"]

    with serving(model) as fleet, ThreadPoolExecutor(len(NAMES)) as pool:
        answers = list(pool.map(lambda name: logprobs(fleet, name), NAMES))
        assert fleet.replica()["runner"] == "V2, asynchronous"
        assert sum(fleet.speculation()["accepted_tokens"])
    with plain_vllm(model["model"], **model["engine"]) as plain:
        np.testing.assert_allclose(
            answers, [logprobs(plain, name) for name in ("plain", *NAMES[1:])], atol=1e-3
        )
    assert not np.allclose(answers[0], answers[2], atol=0.01)
