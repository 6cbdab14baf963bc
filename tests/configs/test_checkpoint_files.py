"""When a download or a folder is whole."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from cluster.deploy import staging
from configs.checks.preflight import check_file
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint, checkpoints_of, fetched
from configs.models.snapshots import on_this_host
from configs.schema.fleet import Model
from tests.cluster.deploy.test_staging import become  # noqa: F401
from tests.configs.checking import write

COMMIT = "0" * 40
INDEX = "model.safetensors.index.json"
SHARD = save({"weight": np.ones(64, np.float32)})
NAMINGS = {
    "from 1": [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)],
    "from 0": [f"model-0000{n}-of-00002.safetensors" for n in (0, 1, 2)],
    "layers": ["layers-0.safetensors", "layers-1.safetensors", "outside.safetensors"],
    "with MTP apart": ["model-1-of-2.safetensors", "model-2-of-2.safetensors", "mtp.safetensors"],
    "PyTorch": ["part-a.bin", "part-b.bin", "part-c.bin"],
}
LAYERS = NAMINGS["layers"]


def fill(folder, shards, present):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).exists():
            (folder / name).write_text("{}")
    index = "pytorch_model.bin.index.json" if shards[0].endswith(".bin") else INDEX
    (folder / index).write_text(json.dumps({"weight_map": {f"w{n}": s for n, s in enumerate(shards)}}))
    for shard in present:
        (folder / shard).write_bytes(SHARD)
    return folder


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(list(NAMINGS.values())), st.sets(st.integers(0, 2)))
def test_a_download_is_whole_only_with_every_shard_in_its_index(tmp_path_factory, shards, arrived):
    cache = tmp_path_factory.mktemp("cache")
    snapshot = fill(cache / "models--a--b/snapshots" / COMMIT, shards, [shards[n] for n in arrived])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        assert Checkpoint("a/b", COMMIT).on_disk() == (snapshot if len(arrived) == 3 else None)
    assert Checkpoint(str(snapshot)).is_whole_folder() == (len(arrived) == 3)


def test_shards_that_came_before_their_index_are_not_a_whole_download(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (fill(tmp_path / "models--a--b/snapshots" / COMMIT, LAYERS, LAYERS[:1]) / INDEX).unlink()
    assert Checkpoint("a/b", COMMIT).on_disk() is None


@pytest.mark.parametrize(
    "content",
    [None, SHARD[:-1], SHARD[:20], b"", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"],
    ids=["absent", "cut in its tensors", "cut in its header", "empty", "an LFS pointer"],
)
def test_a_folder_without_all_of_a_shard_is_refused_by_check_serve_and_staging(tmp_path, content):
    file = write(tmp_path)
    folder = fill(tmp_path / "target", LAYERS, LAYERS)
    model = Model(name="m", model=str(folder))
    assert (check_file(file).problems, fetched(model)) == ([], model)
    (folder / LAYERS[1]).unlink()
    if content is not None:
        (folder / LAYERS[1]).write_bytes(content)
    (problem,) = check_file(file).problems
    assert f"models[0].model: the folder {folder} lacks all or part of {LAYERS[1]}" in problem
    for use in (fetched, on_this_host, lambda model: staging.inspect(checkpoints_of(model))):
        with pytest.raises(UserError, match=LAYERS[1]):
            use(model)


@pytest.mark.parametrize(
    ("absent", "engine"),
    [("tokenizer.json", {"tokenizer": "/models/other"}), (LAYERS[0], {"load_format": "dummy"})],
)
def test_a_folder_need_not_hold_what_the_engine_will_not_read(tmp_path, absent, engine):
    (fill(tmp_path, LAYERS, LAYERS) / absent).unlink()
    with pytest.raises(UserError, match=absent.partition(".")[0]):
        fetched(Model(name="m", model=str(tmp_path)))
    assert fetched(Model(name="m", model=str(tmp_path), engine=engine)).model == str(tmp_path)


@pytest.fixture
def published(become, tmp_path):  # noqa: F811
    become("host")
    shutil.rmtree(tmp_path / "target")
    (fill(tmp_path / "target", LAYERS, LAYERS) / "generation_config.json").write_text("{}")
    return tmp_path / "target"


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("lost", [LAYERS[2], "generation_config.json"])
def test_an_interrupted_download_is_finished(published, has_index, lost):
    if not has_index:
        (published / INDEX).unlink()
    checkpoint = Checkpoint("org/target")
    (checkpoint.fetch() / lost).unlink()
    assert checkpoint.missing_files() == [lost]
    assert staging.inspect([checkpoint]).missing_bytes
    assert (checkpoint.fetch() / lost).read_bytes() == (published / lost).read_bytes()


def test_what_another_program_left_out_of_a_download_is_fetched(published):
    (published / "README.md").write_text("Not needed.")
    snapshot_download("org/target", ignore_patterns=["generation_config.json", "README.md"])
    checkpoint = Checkpoint("org/target")
    assert checkpoint.missing_files() == ["generation_config.json"]
    assert checkpoint.fetch() == checkpoint.on_disk()


def test_a_repository_that_lacks_a_shard_of_its_index_is_refused(published):
    (published / LAYERS[0]).unlink()
    with pytest.raises(UserError, match=f"lacks {LAYERS[0]} on the hub"):
        Checkpoint("org/target").fetch()


def test_looking_at_a_checkpoint_downloads_no_weights_and_pins_no_commit(published, tmp_path):
    folder = Checkpoint("org/target").without_weights(tmp_path / "scratch")
    assert {path.name for path in folder.iterdir()} == {
        "config.json",
        "tokenizer.json",
        "generation_config.json",
    }
    assert not (tmp_path / "host").exists()


def test_an_embedding_model_is_whole_only_with_its_pooling_and_projection(tmp_path):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (fill(tmp_path, LAYERS, LAYERS) / "modules.json").write_text(json.dumps(modules))
    missing = Checkpoint(str(tmp_path)).missing_files()
    assert missing == ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    for file in missing:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert Checkpoint(str(tmp_path)).is_whole_folder()
