import pytest

from configs.errors import UserError
from configs.load.loading import load_fleet


@pytest.fixture
def load(tmp_path):
    def load(text, **others):
        (tmp_path / "base").mkdir(exist_ok=True)
        for name, content in others.items():
            (tmp_path / "base" / f"{name}.yaml").write_text(content)
        (tmp_path / "fleet.yaml").write_text(text)
        return load_fleet(tmp_path / "fleet.yaml")

    return load


@pytest.fixture
def gemma(load):
    """Its drafter, DFlash, brings an attention backend for itself and one for the target."""
    return lambda changes: load(f"extends: gemma-4-31b\nmodels: [{{{changes}}}]").fleet.models[0]


@pytest.mark.parametrize(
    "text", ["extends: Kimi-K2.5-MI300X", "models: [{extends: kimi-k2.5-dflash-mi300x}]"]
)
def test_extending_alone_gives_the_recipe(load, text):
    assert load(text).fleet == load_fleet("kimi-k2.5-mi300x").fleet


def test_keys_merge_at_every_depth_in_any_spelling(gemma):
    model = gemma("name: mine, engine: {max-model-len: 99}, speculation: {k: 2, engine: {revision: v2}}")
    assert (model.name, model.tensor_parallel, model.speculation.k) == ("mine", 2, 2)
    assert (model.engine["max_model_len"], model.engine["reasoning_parser"]) == (99, "gemma4")
    assert model.speculation.engine == {"attention_backend": "TRITON_ATTN", "revision": "v2"}


def test_null_removes_a_key_and_a_blank_leaves_it(gemma):
    model = gemma("tensor_parallel: null, engine: {max_model_len: ~, reasoning_parser: }, speculation: ")
    assert (model.tensor_parallel, model.speculation.method) == (1, "dflash")
    assert ("max_model_len" in model.engine, model.engine["reasoning_parser"]) == (False, "gemma4")


@pytest.mark.parametrize("word", ["off", "null", "none", "false"])
def test_speculation_can_be_turned_off(gemma, word):
    model = gemma(f"speculation: {word}")
    assert (model.speculation, "attention_backend" in model.engine) == (None, False)


@pytest.mark.parametrize("new", ["method: eagle3, drafter: a/b", "drafter: a/b", "method: ngram"])
def test_another_drafter_keeps_nothing_of_the_old_one(gemma, load, new):
    model = gemma(f"speculation: {{{new}}}")
    alone = load(f"models: [{{name: a, model: a/c, speculation: {{{new}}}}}]").fleet.models[0]
    assert model.speculation == alone.speculation
    assert ("attention_backend" in model.engine, model.engine["max_model_len"]) == (False, 32768)


def test_naming_the_same_method_again_keeps_the_drafter(gemma):
    assert gemma("speculation: {method: DFlash}") == gemma("")


def test_each_model_may_extend_its_own_recipe(load):
    fleet = load("models: [{extends: qwen3-8b}, {extends: cpu-tiny}, {name: c, model: a/b}]").fleet
    assert [model.name for model in fleet.models] == ["qwen3-8b", "chat", "c"]


def test_a_fleet_of_several_merges_by_name_and_keeps_its_own_folders(load, tmp_path):
    fleet = load(
        "extends: base/two.yaml\nmodels: [{name: b, tensor_parallel: 4}, {name: c, model: ./c}]",
        two="models: [{name: a, model: ./a}, {name: b, extends: one.yaml}]",
        one="extends: cpu-tiny\nmodels: [{model: ./b}]",
    ).fleet
    assert [(model.name, model.model, model.tensor_parallel) for model in fleet.models] == [
        ("a", f"{tmp_path}/base/a", 1),
        ("b", f"{tmp_path}/base/b", 4),
        ("c", f"{tmp_path}/c", 1),
    ]


def test_an_inherited_key_is_placed_in_both_files(load):
    source = load("# mine\nextends: qwen3-8b\nmodels:\n  - name: a\n").source
    assert source.where(("models", 0, "tensor_parallel")).endswith(
        "fleet.yaml:4: models[0].tensor_parallel (from qwen3-8b.yaml:7)"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "extends: qwen3-8b\nmodels:\n  - name: a\n    speculation:\n      maxk: 3",
            "fleet.yaml:5: .*`max_k`",
        ),
        ("extends: qwen3-8b\nmodels:\n  - speculation:\n      k: 9", "fleet.yaml:4: .*above max_k 7"),
        ("extends: qwen3-8b\nmodels: [{engine: {a-b: 1, a_b: 2}}]", "given twice"),
        ("\nextends: qwen3-8b-eagel3", "fleet.yaml:2: extends: .*did you mean `qwen3-8b-eagle3`"),
        ("extend: qwen3-8b", "did you mean `extends`"),
        ("extends: [qwen3-8b]", "one recipe or file"),
        ("extends: fleet.yaml", "cycle: fleet.yaml -> fleet.yaml"),
        ("extends: base/loop.yaml", "fleet.yaml:1: .*cycle: fleet.yaml -> loop.yaml -> fleet.yaml"),
        ("extends: base/typo.yaml", r"fleet.yaml:1: .*\(from typo.yaml:2\): unknown key"),
        ("extends: base/stray.yaml", "stray.yaml:2: modles: unknown key"),
        ("models: [{extends: base/two.yaml}]", "only a file of one model"),
        ("extends: qwen3-8b\nmodels: {name: a}", "fleet.yaml:2: models: expected a list"),
    ],
)
def test_a_mistake_is_placed_in_the_users_own_file(load, text, message):
    others = {
        "loop": "models: [{extends: ../fleet.yaml}]",
        "typo": "extends: cpu-tiny\nmodels: [{egnine: {}}]",
        "stray": "extends: cpu-tiny\nmodles: []",
        "two": "models: [{name: a, model: a/a}, {name: b, model: a/b}]",
    }
    with pytest.raises(UserError, match=message):
        load(text, **others)
