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
