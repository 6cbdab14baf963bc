"""`check` asks vLLM's own parser and config classes. Here that is the CPU build, without torchvision."""

import functools
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner
from vllm.entrypoints.launchers.cli_args import make_arg_parser

from cluster.cli import app
from cluster.common import host
from configs.checks.preflight import Findings, check_file
from serve.engine import arguments
from serve.engine.offline import validation_process
from serve.engine.offline.validation import validate
from tests.configs.checking import write
from tests.configs.published import QWEN_27B

CPU, GPU = {"accelerator": "cpu"}, {"accelerator": "MI355X"}


@functools.cache
def parser():
    """Building it takes most of a second."""
    return make_arg_parser(arguments._RaisingParser(allow_abbrev=False))


@pytest.fixture
def check(tmp_path, tiny, monkeypatch):
    """Checks the tiny model, with these keys. vLLM is asked in this process, to import it only once."""

    def validate_here(request, env, _scratch):
        with mock.patch.dict(os.environ, env):
            return validate(request)

    def run(**keys):
        file = write(tmp_path, **{"model": str(tiny / "target")} | keys)
        return check_file(file, slow_check=lambda setup: validation_process.vllm_findings(setup, "cpu"))

    monkeypatch.setattr(validation_process, "validate_in_subprocess", validate_here)
    monkeypatch.setattr(arguments, "make_arg_parser", lambda _: parser())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return run


def changed(tiny, folder, **values):
    shutil.copytree(tiny / "target", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))
    return str(folder)


@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_a_fleet_that_runs_has_no_problem_and_nothing_unchecked(check, tiny, placement):
    findings = check(speculation={"drafter": str(tiny / "drafter"), "placement": placement}, **CPU)
    assert (findings.problems, findings.unchecked) == ([], [])


def test_a_gpu_fleet_on_the_cpu_build_is_not_refused_for_the_cpus_limits(check):
    findings = check(engine={"enable_eplb": True}, **GPU)
    (line,) = findings.unchecked
    assert findings.problems == []
    assert "vLLM does not run on MI355X here" in line
    (problem,) = check(engine={"enable_eplb": True}, **CPU).problems
    assert "only supported on CUDA" in problem


@pytest.mark.parametrize("device", [CPU, GPU, {}], ids=["cpu", "MI355X", "no accelerator"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engine": {"dtype": "bf17"}}, ".engine: vLLM refuses it: argument --dtype: invalid choice"),
        ({"engine": {"tool_call_parser": "hermess"}}, "did you mean `hermes`?"),
        ({"engine": {"chat_template": "/gone/template.jinja"}}, "/gone/template.jinja"),
        ({"engine": {"quantization": "fp9"}}, ".model: vLLM refuses it: Unknown quantization method"),
        (
            {"speculation": {"method": "ngram", "engine": {"prompt_lookup_min": 9}}},
            ".speculation: vLLM refuses it: prompt_lookup_min=9 must be",
        ),
    ],
)
def test_what_vllm_refuses_on_any_device_is_refused_at_its_line(check, device, keys, message):
    (problem,) = check(**keys, **device).problems
    assert message in problem


def test_options_are_judged_even_if_the_checkpoint_cannot_be_seen(check):
    (problem,) = check(model="nobody/nothing", engine={"dtype": "bf17"}, **GPU).problems
    assert "invalid choice: 'bf17'" in problem


def test_a_pools_options_are_judged_too(check, tiny):
    pool = {"placement": "separate", "pool": {"engine": {"block_size": "big"}}}
    (problem,) = check(speculation={"drafter": str(tiny / "drafter"), **pool}, **CPU).problems
    assert "speculation.pool: vLLM refuses it: argument --block-size" in problem


def test_an_architecture_that_vllm_lacks_is_refused_in_one_short_line(check, tiny, tmp_path):
    (problem,) = check(
        model=changed(tiny, tmp_path / "new", architectures=["NewForCausalLM"]), **GPU
    ).problems
    assert problem.endswith("['NewForCausalLM'] are not supported for now.")


def test_an_adapter_beyond_the_largest_rank_is_refused(check, tmp_path):
    adapter = {"r": 64, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    (tmp_path / "adapter_model.safetensors").touch()
    engine = {"enable_lora": True, "lora_modules": f"sql={tmp_path}"}
    (problem,) = check(engine=engine, **GPU).problems
    assert "lora_modules: vLLM refuses it: LoRA rank 64 is greater than max_lora_rank 16" in problem
    assert check(engine=engine | {"max_lora_rank": 64}, **GPU).problems == []


def test_a_model_that_needs_torchvision_is_refused_only_for_this_hosts_device(check):
    keys = {"model": "./target", "target": QWEN_27B, "engine": {"max_model_len": 64}}
    (problem,) = check(**keys, **CPU).problems
    assert "the installed vLLM cannot load it: No module named 'torchvision'" in problem
    for elsewhere in (GPU, {}):
        findings = check(**keys, **elsewhere)
        assert findings.problems == []
        assert "torchvision" in findings.unchecked[-1]


def test_a_checkpoints_code_runs_only_if_the_file_trusts_it(check, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = changed(tiny, tmp_path / "own", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (tmp_path / "own/own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
    )
    (problem,) = check(model=folder, **GPU).problems
    assert "trust_remote_code" in problem
    assert not (tmp_path / "ran").exists()
    assert check(model=folder, engine={"trust_remote_code": True}, **GPU).problems == []
    assert (tmp_path / "ran").exists()


def test_the_command_asks_vllm_in_a_process_that_imports_nothing_from_the_current_folder(tmp_path, tiny):
    (tmp_path / "vllm.py").write_text("raise SystemExit('the current folder was imported')")
    engine = {"max_num_seqs": 64, "max_num_batched_tokens": 8}
    file = write(tmp_path, model=str(tiny / "target"), engine=engine, **CPU)
    command = [sys.executable, "-P", "-m", "cluster", "check", file]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "vLLM refuses it: max_num_batched_tokens (8) must be greater than or equal to max_num_seqs" in line


def test_without_vllm_check_does_not_say_that_all_is_well(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "vllm_builds", dict)
    file = write(tmp_path, **GPU)
    assert check_file(file) == Findings()
    done = CliRunner().invoke(app, ["check", str(file)])
    assert done.exit_code == 0
    assert "vLLM was not asked: vLLM is not installed" in done.stderr
    assert "not everything could be checked" in done.stdout


def test_a_vllm_that_does_not_answer_leaves_the_model_unchecked(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(validation_process, "TIMEOUT_S", 0.01)
    file = write(tmp_path, model=str(tiny / "target"), **CPU)
    findings = check_file(file, slow_check=lambda setup: validation_process.vllm_findings(setup, "cpu"))
    (line,) = findings.unchecked
    assert "vLLM could not judge it: it did not answer" in line
