"""Prompts, host lists and hardware as operators really have them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from cluster.bench.workloads import load_prompts
from cluster.deploy.differences import differences
from cluster.launch import image_check
from cluster.launch.host_list import Host, parse
from configs.checks.preflight import check_file
from configs.load.loading import load_fleet
from configs.models.resolution import resolved
from configs.schema.fleet import Model
from serve.engine.options import VLLM_VERSION, speculative_config
from serve.gateway.request_fields import RequestFields
from serve.ray.node import undetected_gpus
from tests.configs.checking import write
from tests.configs.published import QWEN

ASKED, ANSWERED = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}


@pytest.mark.parametrize(
    "entries",
    [
        [
            {"conversations": []},
            {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
        ],
        [{"question_id": 1, "turns": ["Why?", "Say it again."]}],
        [{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [ASKED]}}],
        [{"messages": [ASKED, ANSWERED]}],
        [{"conversation": [ASKED, ANSWERED]}],
        [{"instruction": "Why?", "input": "", "output": "Because."}],
    ],
    ids=["ShareGPT", "Spec-Bench", "batch", "fine-tuning", "LMSYS", "Alpaca"],
)
def test_common_formats_give_the_question_without_its_answer(tmp_path, entries):
    for name, text in (
        ("a.json", json.dumps(entries, indent=2)),
        ("a.jsonl", "\n".join(map(json.dumps, entries))),
    ):
        (tmp_path / name).write_text(text)
        assert load_prompts(str(tmp_path / name)) == [[ASKED]]


@pytest.mark.parametrize(
    "text",
    [
        "one ansible_host=10.0.0.1 gpus=8\ntwo ansible_host=10.0.0.2 gpus=8\n[head]\ntwo\n[workers]\none",
        "[head]\ntwo\n[nodes]\none ansible_host=10.0.0.1 gpus=8\ntwo ansible_host=10.0.0.2 gpus=8",
        "10.0.0.2:8\n10.0.0.1:8",
    ],
)
def test_an_inventorys_own_names_and_mpichs_slots_are_read(text):
    assert parse(text, "hosts", resolve={}.__getitem__).hosts == [
        Host("10.0.0.2", gpus=8),
        Host("10.0.0.1", gpus=8),
    ]


@pytest.mark.parametrize(
    ("vendor", "device", "kind"),
    [
        ("0x1002", "0x75b3", "MI355X"),
        ("0x1002", "0x74b5", "MI300X"),
        ("0x1002", "0x74a5", "MI300X"),
        ("0x8086", "0x75b3", None),
    ],
)
def test_a_virtual_gpu_gets_the_type_that_recipes_ask_for(tmp_path, vendor, device, kind):
    (folder := tmp_path / "0000:05:00.0").mkdir()
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "device").write_text(f"{device}\n")
    assert undetected_gpus(tmp_path) == ({f"accelerator_type:AMD-Instinct-{kind}-OAM": 1} if kind else {})


def test_a_billing_block_that_is_new_each_time_does_not_change_where_a_request_goes():
    def prefix(nonce):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 99)
        ]
        body = msgspec.json.encode({"system": system, "messages": [ASKED]})
        return msgspec.json.decode(body, type=RequestFields).prefix("tenant")

    assert prefix(1) == prefix(2)


def test_an_update_lists_each_changed_key_and_shows_no_secret():
    old = Model(name="chat", model="a/b", engine={"seed": 1, "hf_token": "sesame"}, env={"A": "sesame"})
    new = Model(name="chat", model="a/b", engine={"hf_token": "opened"}, env={"A": "opened"}, max_queue=9)
    assert differences(old, new) == [
        "engine.hf_token: <hidden> to <hidden>",
        "engine.seed: 1 to unset",
        "env.A: <hidden> to <hidden>",
        "max_queue: unset to 9",
    ]


def test_an_update_hides_a_secret_whose_name_does_not_give_it_away():
    old = Model(name="chat", model="a/b", engine={"model_loader_extra_config": {"login": "sesame"}})
    new = Model(name="chat", model="a/b", engine={"download_dir": "/mnt/sesame"})
    assert differences(old, new) == [
        'engine.download_dir: unset to "/mnt/<hidden>"',
        "engine.model_loader_extra_config.login: <hidden> to unset",
    ]


def test_an_accented_name_is_printed_under_an_ascii_locale(tmp_path):
    (tmp_path / "fleet.yaml").write_text("models: [{name: café, model: a/b, accelerator: MI350X}]", "utf-8")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "cluster", "resolve", tmp_path / "fleet.yaml"], capture_output=True, env=env
    )
    assert (done.returncode, "café".encode() in done.stdout) == (0, True)


V4 = QWEN | {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"], "dspark_block_size": 5}


@pytest.mark.parametrize("speculation", [{"method": "dspark"}, {}])
def test_dspark_drafts_from_the_targets_own_checkpoint(tmp_path, speculation):
    file = write(tmp_path, V4, speculation=speculation, accelerator="gpu")
    assert check_file(file).problems == []
    settled = resolved(load_fleet(file).fleet.models[0]).speculation
    assert speculative_config(settled, settled.max_k) == {"method": "dspark", "num_speculative_tokens": 5}


def test_dspark_needs_a_drafter_for_any_other_target(tmp_path):
    (problem,) = check_file(write(tmp_path, speculation={"method": "dspark"})).problems
    assert "has no DSpark layers" in problem


def test_vllms_own_command_runs():
    said = subprocess.check_output([Path(sys.executable).with_name("vllm"), "--version"], text=True)
    assert said.split()[-1].startswith(VLLM_VERSION)


def test_the_images_last_step_passes_where_specfleet_is_installed():
    dockerfile = (Path(image_check.__file__).with_name("Dockerfile")).read_text()
    assert re.search(r"^ARG BASE=\S+@sha256:[0-9a-f]{64}$", dockerfile, re.MULTILINE)
    assert f"-m {image_check.__name__}" in dockerfile
    subprocess.run([sys.executable, "-m", image_check.__name__], cwd="/", check=True)
