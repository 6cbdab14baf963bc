from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.errors import UserError
from configs.load.catalogue import recipe_names
from configs.load.loading import load_fleet
from configs.schema.fleet import Fleet

CLEAN = """\
version: 1
models:
  - name: chat
    model: org/target
    accelerator: MI355X
    tensor_parallel: 2
    engine: {max_model_len: 2048}
    env: {VLLM_ROCM_USE_AITER: "1"}
    speculation:
      method: draft_model
      drafter: org/drafter
      k: 0
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("fleet") / "fleet.yaml"

    def load(content):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_fleet(file).fleet

    return load


def test_only_name_and_model_are_required(load):
    (model,) = load("models: [{name: a, model: org/b}]").models
    assert (model.tensor_parallel, model.speculation, model.accelerator) == (1, None, None)


def test_the_recipes_load():
    assert recipe_names()[:3] == ["cpu-demo", "cpu-pool", "cpu-tiny"]
    for name in recipe_names():
        assert load_fleet(name).fleet.models[0].speculation.k == "adaptive"


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(CLEAN.encode(encoding) for encoding in ("utf-32-le", "utf-32-be")),
        CLEAN.replace("\n", "\r\n"),
        ("\ufeff" + CLEAN).encode("utf-8-sig"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("MI355X", "mi355x # ours"),
        CLEAN.replace("draft_model", "Draft-Model"),
        CLEAN.replace("max_model_len", "--max-model-len").replace(
            "tensor_parallel: 2", 'tensor-parallel: "2"'
        ),
        CLEAN.replace("k: 0", "k: off").replace('"1"', "1").replace("version: 1", 'version: "1"'),
        CLEAN.replace("k: 0", "<<: &shared {k: '0'}\n      max_k:"),
    ],
)
def test_a_file_as_people_save_it_is_the_clean_file(load, content):
    assert load(content) == load(CLEAN)


def test_a_fleet_written_out_reads_back_the_same(load):
    assert load(load(CLEAN).model_dump_json(exclude_none=True)) == load(CLEAN)


def test_folders_are_found_from_the_file_and_from_home(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "f.yaml").write_text("models: [{name: a, model: weights, speculation: {drafter: ~/d}}]")
    assert load_fleet(tmp_path / "f.yaml").fleet.models[0].checkpoints == (
        str(tmp_path / "weights"),
        str(Path.home() / "d"),
    )


def test_values_that_yaml_would_change_stay_as_written(load):
    (model,) = load("models: [{name: a, model: a/b, env: {A: 0123, B: 12:30, C: 2026-01-31}}]").models
    assert model.env == {"A": "0123", "B": "12:30", "C": "2026-01-31"}


def test_max_k_grows_to_hold_a_pinned_k(load):
    assert load(CLEAN.replace("k: 0", "k: 12")).models[0].speculation.max_k == 12


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 8)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 8}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("drafter:", "draftr:"),
            r":11: models\[0\].speculation.draftr: .*did you mean `drafter`",
        ),
        (CLEAN.replace("tensor_parallel", "tensor_paralel"), ":6: .*did you mean `tensor_parallel`"),
        (CLEAN.replace("    model: org/target\n", ""), r":3: models\[0\].model: this key is required"),
        (CLEAN + "      k: 3\n", ":13: `k` is already on line 12"),
        (CLEAN + "      max-k: 3\n      max_k: 4\n", "given twice"),
        (CLEAN.replace("k: 0", "k: -1"), ":12: .*whole number.* not -1"),
        (CLEAN.replace("k: 0", "k: on"), ":12: .*whole number"),
        (CLEAN.replace("k: 0", "k: 99"), "above the limit of 32"),
        (CLEAN.replace("k: 0", "k: 5\n      max_k: 3"), "above max_k 3"),
        (CLEAN.replace("draft_model", "ngram"), "uses no `drafter`"),
        (CLEAN.replace("draft_model", "medusa"), "'medusa' is not supported; use one of .*draft_model"),
        (CLEAN.replace("max_model_len", "tensor-parallel-size"), "use the model's `tensor_parallel`"),
        (CLEAN.replace("max_model_len: 2048", "data_parallel_size: 2"), "cannot agree on K"),
        (CLEAN.replace("parallel: 2", "parallel: yes"), "expected a number"),
        (CLEAN.replace("version: 1", "version: 2"), "reads version 1, not 2"),
        (CLEAN + "  - {name: chat, model: a/b}", "two models are named 'chat'"),
        (CLEAN.replace("    model", "\tmodel"), ":4: .*not tabs"),
        (CLEAN.replace("chat", "café").encode("cp1252"), ":3: not UTF-8"),
        ("# nothing", "empty"),
        ("- a list", "expected `key: value` lines"),
        pytest.param(BOMB, "aliases", id="alias bomb"),
        pytest.param(MERGE_BOMB, "aliases", id="merge bomb"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "aliases", id="text bomb"),
        (CLEAN.replace("k: 0", "k: !!bool x"), "not valid YAML"),
        (CLEAN.encode("utf-16")[:-1], "not UTF-16-LE text"),
        (b"PK\x03\x04", "a workbook or an archive"),
        ("a: &a [*a]", "nested more than"),
        pytest.param("[" * 5000, "nested more than", id="deep"),
        pytest.param("#" * 300_000, "larger than the limit", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_cure(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_every_mistake_is_reported_at_once(load):
    with pytest.raises(UserError) as raised:
        load(CLEAN.replace("MI355X", "TPU").replace("k: 0", "k: lots").replace("env", "environment"))
    assert len(raised.value.problems) == 3


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("\n\t :-{}[]&*!~#'\"?|<09a\0é", max_size=5))
def test_any_damage_gives_a_fleet_or_a_clear_error(load, at, cut, inserted):
    try:
        outcome = load(CLEAN[:at] + inserted + CLEAN[at + cut :])
    except UserError as error:
        outcome = error
    assert isinstance(outcome, Fleet) or all("fleet.yaml" in problem for problem in outcome.problems)
