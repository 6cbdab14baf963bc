"""Limits, stored responses, usage and logs, with the official client and the commands."""

import csv
import io
import json
import os
import subprocess
import sys

import openai
import pytest

from tests.endpoint import eventually

pytestmark = pytest.mark.engine

HELLO = [{"role": "user", "content": "once upon"}]
SHORT = {"model": "chat", "temperature": 0, "max_output_tokens": 8}


def client_of(fleet, name="app"):
    """Each request has a connection of its own, so that they spread over the gateways."""
    options = {"max_retries": 0, "default_headers": {"connection": "close"}}
    return openai.OpenAI(base_url=f"{fleet.server.url}/v1", api_key=f"sk{name}", **options)


def specfleet(fleet, *words):
    command = [sys.executable, "-m", "cluster", *words, "--url", fleet.server.url]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"SPECFLEET_API_KEY": "skops"}
    )


def test_a_limit_holds_across_gateways_and_usage_is_what_the_client_was_told(fleet):
    client, told = client_of(fleet, "-metered"), []
    told.append(client.chat.completions.create(model="mild", messages=HELLO, max_tokens=9, n=2).usage)
    told.append(client.embeddings.create(model="embed", input=["one", "two words"]).usage)
    for _ in range(6):
        with pytest.raises(openai.RateLimitError) as refusal:
            client.embeddings.create(model="embed", input="one")
    assert 0 < int(refusal.value.response.headers["retry-after"]) <= 30
    rows = list(csv.DictReader(io.StringIO(specfleet(fleet, "usage", "--csv", "--key=-metered").stdout)))
    assert [
        (row["key"], row["model"], int(row["prompt_tokens"]), int(row["generated_tokens"])) for row in rows
    ] == [
        ("'-metered", "embed", told[1].prompt_tokens, 0),
        ("'-metered", "mild", told[0].prompt_tokens, told[0].completion_tokens),
    ]
    assert fleet.named("embed").metric("specfleet_prompt_tokens_total") >= told[1].prompt_tokens
    assert "-metered" in specfleet(fleet, "usage").stdout


def test_a_follow_up_is_the_whole_conversation_and_only_its_key_can_read_it(fleet):
    client = client_of(fleet)
    first = client.responses.create(input="first", **SHORT)
    *_, last = client.responses.create(input="second", previous_response_id=first.id, stream=True, **SHORT)
    turns = [{"role": "user", "content": "first"}, *first.output, {"role": "user", "content": "second"}]
    whole = client.responses.create(input=turns, store=False, **SHORT)
    assert (last.response.output_text, last.response.usage.input_tokens) == (
        whole.output_text,
        whole.usage.input_tokens,
    )
    assert whole.usage.input_tokens > 2 * first.usage.input_tokens
    assert [client.responses.retrieve(first.id) for _ in range(6)] == [first] * 6
    for asker, response in ((client_of(fleet, "ops"), first), (client, whole)):
        with pytest.raises(openai.NotFoundError):
            asker.responses.retrieve(response.id)


def test_a_background_response_ends_by_itself_or_is_cancelled(fleet):
    client = client_of(fleet)
    begun = client.responses.create(input="first", background=True, **SHORT)
    eventually(lambda: client.responses.retrieve(begun.id).status not in ("queued", "in_progress"))
    assert (
        client.responses.retrieve(begun.id).output_text
        == client.responses.create(input="first", **SHORT).output_text
    )
    assert [
        event.sequence_number for event in client.responses.retrieve(begun.id, stream=True, starting_after=1)
    ][:2] == [2, 3]
    with fleet.stream("/v1/completions", prompt="a", n=16, max_tokens=250, ignore_eos=True):
        endless = SHORT | {"max_output_tokens": 230, "extra_body": {"ignore_eos": True}}
        begun = client.responses.create(input="a", background=True, **endless)
        assert client.responses.cancel(begun.id).status == "cancelled"


def test_logs_finds_a_request_by_its_answers_id_and_says_where_its_time_went(fleet):
    fleet.set_k(3)
    answer = client_of(fleet).chat.completions.create(
        model="chat", messages=HELLO, max_tokens=30, temperature=0
    )
    line = json.loads(eventually(lambda: specfleet(fleet, "logs", answer.id, "--json").stdout))
    assert (line["key"], line["replicas"]) == ("app", [fleet.replica()["replica"]])
    assert 0 < line["accepted_tokens"] < line["generated_tokens"] == answer.usage.completion_tokens
    assert 0 <= line["queue_s"] <= line["first_token_s"] <= line["seconds"]
    assert f"{line['accepted_tokens']} from drafts" in specfleet(fleet, "logs", "-n", "1").stdout
    assert specfleet(fleet, "logs", "unknown").returncode == 1
