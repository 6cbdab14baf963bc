import json
import os
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants

from configs.checks.preflight import preflight
from configs.load.loading import load_fleet
from configs.models.checkpoints import Checkpoint
from configs.models.memory import GIB, cpu_bytes
from configs.schema.fleet import Model

CONFIG = {"vocab_size": 100, "num_attention_heads": 8, "torch_dtype": "bfloat16"}


@pytest.fixture
def fleet_file(tmp_path):
    def write(drafter=None, **changes):
        for name, config in (("target", CONFIG), ("drafter", CONFIG | (drafter or {}))):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "config.json").write_text(json.dumps(config))
        model = {"name": "m", "model": "./target", "speculation": {"drafter": "./drafter"}} | changes
        (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]}))
        return tmp_path / "fleet.yaml"

    return write


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"drafter": {"vocab_size": 99}}, "has 99 tokens, the target's 100"),
        ({"drafter": {"num_attention_heads": 9}, "tensor_parallel": 2}, "drafter's 9 attention heads"),
        (
            {
                "drafter": {"architectures": ["LlamaForCausalLMEagle3"]},
                "speculation": {"method": "draft_model", "drafter": "./drafter"},
            },
            "needs a whole model",
        ),
        ({"model": "./gone"}, "gone does not exist"),
        ({"model": "not a name"}, "neither a folder nor a hub name"),
        ({"accelerator": "cpu", "engine": {"kv_cache_memory_bytes": "2 gigs"}}, "like 512M or 2G"),
    ],
)
def test_a_mismatch_is_found_without_weights(fleet_file, changes, cause):
    (problem,) = preflight(load_fleet(fleet_file(**changes))).problems
    assert cause in problem


def test_offline_it_says_what_it_could_not_check(fleet_file, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    findings = preflight(load_fleet(fleet_file(model="nobody/nothing")))
    assert findings.problems == []
    assert "nobody/nothing is not on disk" in findings.unchecked[0]


def test_an_unreachable_hub_gets_one_line(fleet_file):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-m", "cluster", "check", fleet_file(model="nobody/nothing")]
        (line,) = subprocess.run(command, capture_output=True, text=True, env=env).stderr.splitlines()
    assert "nobody/nothing is not on disk, and cannot be downloaded" in line


@pytest.mark.parametrize(("drafter", "status"), [({}, 0), ({"vocab_size": 1}, 2)])
def test_a_quick_check_answers_without_importing_an_engine(fleet_file, drafter, status):
    command = [sys.executable, "-X", "importtime", "-m", "cluster", "check", fleet_file(drafter), "--json"]
    done = subprocess.run([*command, "--quick"], capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (status, status == 0)
    assert not {"ray", "torch", "vllm"} & set(done.stderr.split())


def test_float32_doubles_the_memory_of_16_bit_weights(fleet_file):
    folder = fleet_file().with_name("target")
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(GIB)
    narrow, wide = (
        cpu_bytes(Model(name="m", model=str(folder), engine={"dtype": d})) for d in ("auto", "float32")
    )
    assert wide - narrow == GIB


def test_a_download_that_lacks_a_shard_is_not_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--a--b" / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "model-00001-of-00002.safetensors"):
        (snapshot / name).touch()
    assert Checkpoint("a/b", "0" * 40).on_disk() is None
    (snapshot / "model-00002-of-00002.safetensors").touch()
    assert Checkpoint("a/b", "0" * 40).on_disk() == snapshot
