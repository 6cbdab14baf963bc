import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from configs.errors import UserError
from configs.load.catalogue import RECIPES
from configs.load.json_schemas import fleet_schema, policy_schema
from configs.load.loading import load_fleet
from configs.schema.policy import Policy, load_policy

ROOT = Path(__file__).parents[2]
KINDS = {"fleet": (fleet_schema, load_fleet), "policy": (policy_schema, load_policy)}
POLICY = "version: 1\nmin_replicas: 1\nmax_replicas: 4\n"


def is_valid(kind, text):
    return Draft202012Validator(KINDS[kind][0]()).is_valid(yaml.safe_load(text))


@pytest.mark.parametrize("kind", KINDS)
def test_the_schema_is_a_json_schema(kind):
    assert Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(KINDS[kind][0]())


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_valid(path):
    assert is_valid("fleet", path.read_text())


def test_the_examples_in_the_docs_are_valid_and_load(tmp_path):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [block for page in pages for block in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    marks = {"fleet": r"(?m)^(models|extends):", "policy": r"(?m)^min_replicas:"}
    examples = [(kind, block) for block in blocks for kind in KINDS if re.search(marks[kind], block)]
    assert {kind for kind, _ in examples} == KINDS.keys()
    for kind, text in examples:
        (tmp_path / "example.yaml").write_text(text)
        assert is_valid(kind, text), text
        assert KINDS[kind][1](tmp_path / "example.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "extends: qwen3-8b",
        "models: [{extends: qwen3-8b, speculation: off, tensor_parallel: null}]",
        "extends: kimi-k2.5\nmodels: [{env: {VLLM_ROCM_USE_AITER: null}, speculation: {k: off}}]",
    ],
)
def test_a_file_that_extends_needs_nothing_more(text):
    assert is_valid("fleet", text)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("fleet", "version: 1"),
        ("fleet", "models: []"),
        ("fleet", "models: [{name: a}]"),
        ("fleet", "extends: cpu-tiny\nversion: 2"),
        *(
            ("fleet", f"models: [{{extends: cpu-tiny, {mistake}}}]")
            for mistake in (
                "tensor_paralel: 2",
                "tensor_parallel: 0",
                "accelerator: TPU",
                "speculation: {method: medusa}",
                "speculation: {k: lots}",
                "speculation: {max_k: 99}",
                "speculation: on",
            )
        ),
        ("policy", "version: 1\nmin_replicas: 1"),
        ("policy", POLICY.replace("version: 1", "version: 2")),
        ("policy", POLICY.replace("4", "0")),
        ("policy", POLICY.replace("4", "yes")),
        ("policy", POLICY + "first_token: 2"),
        ("policy", POLICY + "per_token_ms: 0"),
        ("policy", POLICY + "scale_up_delay_s: -1"),
    ],
)
def test_schema_and_loader_both_refuse_a_bad_file(tmp_path, kind, text):
    assert not is_valid(kind, text)
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml:\d"):
        KINDS[kind][1](tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    "content",
    [
        POLICY.encode(),
        POLICY.replace("\n", " # note\r\n").encode("utf-16"),
        POLICY.replace("_", "-").replace("4", "'4'").replace("1", '"1"').encode("utf-8-sig"),
    ],
)
def test_a_policy_needs_three_keys_however_it_was_saved(tmp_path, content):
    (tmp_path / "p.yaml").write_bytes(content)
    policy = load_policy(tmp_path / "p.yaml")
    assert policy == Policy(version=1, min_replicas=1, max_replicas=4)
    assert policy.scale_up_delay_s < policy.scale_down_delay_s


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POLICY + "first_token_s: 2", ":4: .*did you mean `first_token_ms`"),
        (POLICY + "max_replicas: 5", ":4: .*already on line 3"),
        (POLICY.replace("min_replicas: 1", "min_replicas: 5"), "min_replicas is 5, above max_replicas 4"),
    ],
)
def test_a_mistake_in_a_policy_is_named(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_policy(tmp_path / "p.yaml")
