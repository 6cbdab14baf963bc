"""What one host does to get its weights, against a stand-in hub on loopback."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from cluster.deploy import staging
from configs.errors import UserError
from configs.models import snapshots
from configs.models.checkpoints import checkpoints_of
from configs.schema.fleet import Model
from tests.cluster.deploy import hub

SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
MODEL = Model(name="m", model="org/target")


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Call it with a name to go on as a host with that cache."""
    (tmp_path / "target").mkdir()
    for name, text in {
        "config.json": "{}",
        "tokenizer.json": "[]",
        SHARDS[0]: "1" * 500,
        SHARDS[1]: "2" * 700,
    }.items():
        (tmp_path / "target" / name).write_text(text)
    with hub.server(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        for name, value in {
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "ENDPOINT": url,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield lambda name: monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / name))
        server.shutdown()


def test_a_late_host_with_another_cache_gets_the_commit_that_was_pinned(become, tmp_path):
    become("head")
    on_disk = snapshots.pinned(MODEL)
    (tmp_path / "main").write_text("b" * 40)
    assert snapshots.pinned(MODEL) == on_disk
    become("late")
    there = snapshots.on_this_host(on_disk)
    assert there.model == str(tmp_path / "late/models--org--target/snapshots" / hub.COMMIT)
    assert snapshots.portable(there) == snapshots.portable(on_disk)
    assert json.loads(Path(there.model, "config.json").read_text()) == {}


def test_a_download_stays_at_the_commit_it_began_with_when_the_branch_moves(become, tmp_path):
    become("host")
    (checkpoint,) = checkpoints_of(MODEL)
    begun = checkpoint.pin()
    (tmp_path / "main").write_text("b" * 40)
    assert checkpoint.fetch() == begun == checkpoint.on_disk()
    assert {path.name for path in begun.iterdir()} == {"config.json", "tokenizer.json", *SHARDS}


def test_a_download_goes_on_from_the_files_it_has_and_then_needs_no_hub(become, tmp_path, monkeypatch):
    become("host")
    wanted = checkpoints_of(snapshots.pinned(MODEL))
    assert staging.inspect(wanted).missing_bytes == {"org/target": 1200}
    staging.download(wanted)
    last = Path(wanted[0].name, SHARDS[1])
    last.resolve().unlink()
    last.unlink()
    assert staging.inspect(wanted).missing_bytes == {"org/target": 700}
    staging.download(wanted)
    assert [(tmp_path / "sent").read_text().count(shard) for shard in SHARDS] == [1, 2]
    assert staging.stored_bytes(wanted) == 1204
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert staging.inspect(wanted).missing_bytes == {}


def test_access_and_disk_are_checked_before_any_weights_move(become, tmp_path, monkeypatch):
    become("head")
    wanted = checkpoints_of(snapshots.pinned(MODEL))
    become("worker")
    with pytest.raises(UserError, match="set HF_TOKEN if it is gated") as refusal:
        staging.inspect(wanted, "hf_wrong")
    assert "hf_wrong" not in str(refusal.value)
    monkeypatch.setattr(staging, "SPARE_BYTES", 2 * shutil.disk_usage(tmp_path).total)
    assert "org/target would need" in staging.inspect(wanted, hub.TOKEN).shortfall
    assert "safetensors" not in (tmp_path / "sent").read_text()


def publish(root, name, *files, size=30):
    (root / name).mkdir(exist_ok=True)
    for file in files:
        (root / name / file).write_text(file.ljust(size))


def test_what_lies_in_other_repositories_is_staged_too_without_their_weights(become, tmp_path, monkeypatch):
    code = json.dumps({"auto_map": {"AutoModel": "org/code--modeling.Model"}})
    (tmp_path / "target/config.json").write_text(code)
    publish(tmp_path, "words", "tokenizer_config.json", "tokenizer.model.v3", "a.safetensors")
    publish(tmp_path, "code", "modeling.py", "layers.py", "b.safetensors")
    publish(tmp_path, "lora", "adapter_config.json", "adapter_model.safetensors")
    engine = {"tokenizer": "org/words", "trust_remote_code": True, "lora_modules": ["sql=org/lora"]}
    become("host")
    wanted = checkpoints_of(snapshots.pinned(MODEL.model_copy(update={"engine": engine})))
    assert staging.inspect(wanted).missing_bytes == {"org/target": 1200 + 6 * 30}
    staging.download(wanted)
    sent = [line.split(maxsplit=1)[1] for line in (tmp_path / "sent").read_text().splitlines()]
    assert [each for each in sent if not each.startswith("target")] == [
        *("words tokenizer.model.v3", "words tokenizer_config.json"),
        *("lora adapter_model.safetensors", "lora adapter_config.json"),
        *("code layers.py", "code modeling.py"),
    ]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert staging.inspect(wanted).missing_bytes == {}


def test_only_the_set_of_weights_that_vllm_loads_is_downloaded(become, tmp_path):
    publish(tmp_path, "target", "consolidated.safetensors", size=1100)
    become("host")
    for engine, weights, size in (
        ({}, ["consolidated.safetensors"], 1100),
        ({"load_format": "hf"}, SHARDS, 1200),
    ):
        (tmp_path / "sent").write_text("")
        (checkpoint,) = checkpoints_of(MODEL.model_copy(update={"engine": engine}))
        assert checkpoint.missing_bytes() == size
        checkpoint.fetch()
        assert [word for word in (tmp_path / "sent").read_text().split() if "safetensors" in word] == weights
        assert checkpoint.weight_bytes() == size
