import pytest
from huggingface_hub import constants

from configs.errors import UserError
from configs.load.loading import load_fleet
from configs.models.resolution import resolved
from configs.schema.fleet import Model, Speculation
from tests.configs.checking import check, write
from tests.configs.published import (
    GEMMA,
    LATENT,
    QWEN,
    QWEN_27B,
    SMALL_QWEN,
    THREE_MTP_LAYERS,
    assistant,
    dflash,
    dspark,
    eagle3,
    head,
    speculator,
)

NESTED_BLOCK = {"block_size": 8, "target_layer_ids": [1, 9]}


def resolve(folder, *args, **keys):
    return resolved(load_fleet(write(folder, *args, **keys)).fleet.models[0]).speculation


@pytest.mark.parametrize(
    ("target", "drafter", "method", "max_k"),
    [
        (QWEN, SMALL_QWEN, "draft_model", 7),
        (QWEN, SMALL_QWEN | {"pard_token": 5, "block_size": 4}, "draft_model", 7),
        (QWEN, eagle3(QWEN), "eagle3", 7),
        (QWEN, head(QWEN, "LlamaForCausalLM", draft_vocab_size=32000), "eagle3", 7),
        (QWEN, head(QWEN, "Eagle3DeepseekV2ForCausalLM", **LATENT), "eagle3", 7),
        (QWEN, speculator(QWEN, "Qwen/Qwen3-8B", "eagle3"), "eagle3", 7),
        (QWEN, eagle3(QWEN, pard_token=5), "peagle", 7),
        (QWEN, head(QWEN, "LlamaForCausalLM", 4, draft_vocab_size=32000, ptd_token_id=5), "peagle", 7),
        (QWEN, speculator(QWEN, "Qwen/Qwen3-8B", "peagle"), "peagle", 7),
        (QWEN, dflash(QWEN), "dflash", 15),
        (QWEN, dflash(QWEN, block_size=None, dflash_config=NESTED_BLOCK), "dflash", 7),
        (QWEN, dflash(QWEN, block_size=64), "dflash", 32),
        (QWEN, speculator(QWEN, "Qwen/Qwen3-8B", "dflash2", block_size=4), "dflash", 3),
        (QWEN, dspark(QWEN, block_size=5), "dspark", 5),
        (QWEN, speculator(QWEN, "Qwen/Qwen3-8B", "dspark", block_size=5), "dspark", 4),
        (
            QWEN,
            speculator(QWEN, "Qwen/Qwen3-8B", "dspark", block_size=5, sample_from_anchor=True),
            "dspark",
            5,
        ),
        (GEMMA, assistant(GEMMA), "gemma4_mtp", 7),
        (QWEN_27B, None, "mtp", 7),
        (THREE_MTP_LAYERS, None, "mtp", 6),
    ],
)
def test_the_checkpoints_tell_the_method_and_the_longest_draft(tmp_path, target, drafter, method, max_k):
    speculation = resolve(tmp_path, target, drafter, {})
    assert (speculation.method, speculation.max_k) == (method, max_k)
    assert check(tmp_path, target, drafter, {}).problems == []


def test_what_the_file_gives_is_kept(tmp_path):
    assert resolve(tmp_path, QWEN, dflash(QWEN), {"max_k": 3}).max_k == 3
    assert resolve(tmp_path, THREE_MTP_LAYERS, None, {"k": 7}).max_k == 9


@pytest.mark.parametrize(
    ("drafter", "cause"),
    [(None, "has no MTP layers"), (head(QWEN, "MedusaModel"), "for medusa, which is not supported")],
)
def test_checkpoints_that_tell_no_usable_method_are_refused(tmp_path, drafter, cause):
    with pytest.raises(UserError, match=cause):
        resolve(tmp_path, QWEN, drafter, {})


def test_what_is_left_to_the_checkpoints_survives_being_written_out(tmp_path):
    def reread(model):
        return Model.model_validate_json(model.model_dump_json(exclude_none=True))

    (model,) = load_fleet(write(tmp_path, QWEN, dflash(QWEN))).fleet.models
    assert resolved(reread(model)) == reread(resolved(model)) == resolved(model) != model


def test_offline_only_a_named_method_resolves(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    named, unnamed = (
        Model(name="m", model="nobody/a", speculation={"drafter": "nobody/b", "method": method})
        for method in ("dflash", None)
    )
    assert resolved(named) == named
    with pytest.raises(UserError, match="give m a `method`"):
        resolved(unnamed)


@pytest.mark.parametrize(
    ("spelling", "method"),
    [("EAGLE-3", "eagle3"), ("P-EAGLE", "peagle"), ("Gemma 4 MTP", "gemma4_mtp"), ("DFlash", "dflash")],
)
def test_a_method_may_be_spelt_as_it_is_published(spelling, method):
    assert Speculation(method=spelling, drafter="a/b").method == method


def test_so_may_those_without_a_drafter():
    assert [Speculation(method=name).method for name in ("n-gram", "Native MTP")] == ["ngram", "mtp"]
