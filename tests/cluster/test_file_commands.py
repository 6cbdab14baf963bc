import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.commands.resolve import launches, shell_command
from cluster.convert.flags import LIST_FLAGS
from configs.errors import UserError
from configs.load.catalogue import recipe_names
from configs.load.loading import load_fleet


def run(*words, stdin=None):
    result = CliRunner().invoke(app, list(map(str, words)), input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def converted(*words, stdin=None):
    result = run("convert", *words, stdin=stdin)
    (model,) = yaml.safe_load(result.stdout)["models"]
    return model, result.stderr


def test_every_drafter_of_every_target_is_listed_for_both_gpus():
    listed = [r for r in json.loads(run("recipes", "--json").stdout)["recipes"] if r["accelerator"] != "cpu"]
    listed = [r for r in listed if not r["name"].endswith("-pool")]
    by_gpu = [
        {(r["model"], r["method"]) for r in listed if r["accelerator"] == gpu} for gpu in ("MI355X", "MI300X")
    ]
    assert by_gpu[0] == by_gpu[1]
    assert (len(by_gpu[0]), len({model for model, _ in by_gpu[0]})) == (23, 10)
    assert set(recipe_names()) <= set(run("recipes").stdout.split())


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-8b-dspark", "Qwen3-8B-MI355X"])
def test_a_name_may_leave_the_defaults_out(name):
    assert load_fleet(name).fleet == load_fleet("qwen3-8b-dspark-mi355x").fleet


@pytest.mark.parametrize(
    "name", ["cpu-tiny", "gemma-4-31b-dspark-mi300x", "minimax-m3", "qwen3.6-35b-a3b-mtp"]
)
def test_a_printed_recipe_is_the_same_fleet(name, tmp_path):
    (tmp_path / "f.yaml").write_text(run("recipes", name).stdout)
    assert load_fleet(tmp_path / "f.yaml").fleet == load_fleet(name).fleet


def test_the_file_commands_import_no_engine():
    script = (
        "import sys; from cluster.cli import app\n"
        "for line in ('recipes', 'resolve kimi-k2.5', 'schema policy', 'convert vllm serve a/b'):\n"
        "    app(line.split(), standalone_mode=False)\n"
        "print({'vllm', 'torch', 'ray', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


@pytest.mark.parametrize("command", [["resolve"], ["resolve", "--json"], ["recipes"]])
def test_secrets_are_not_printed(tmp_path, command):
    env = {"HF_TOKEN": "sesame", "https_proxy": "http://me:sesame@proxy", "BYTES_PER_TOKEN": 777}
    model = {"extends": "qwen3-8b", "env": env, "engine": {"hf_token": "sesame"}}
    (tmp_path / "f.yaml").write_text(json.dumps({"models": [model]}))
    output = run(*command, tmp_path / "f.yaml").output
    assert ("sesame" in output, "HF_TOKEN" in output, "777" in output) == (False, True, True)


def test_a_shell_reads_the_resolved_command_word_for_word(tmp_path):
    awkward = 'it\'s "$HOME" `x`; #\n'
    model = {"extends": "minimax-m3", "name": "my model", "engine": {"chat_template": awkward}}
    (tmp_path / "f.yaml").write_text(json.dumps({"models": [model]}))
    (launch,) = launches(str(tmp_path / "f.yaml"))
    script = f"""vllm() {{ printf '%s\\0' vllm "$@"; }}\n{shell_command(launch)}"""
    assert subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1] == launch.command


@pytest.mark.parametrize("name", [name for name in recipe_names() if name.endswith("mi355x")])
def test_a_resolved_recipe_converts_back(name, tmp_path):
    model, _ = converted(stdin=run("resolve", name).stdout)
    (tmp_path / "f.yaml").write_text(json.dumps({"models": [model | {"accelerator": "MI355X"}]}))
    (before,), (after,) = launches(name), launches(str(tmp_path / "f.yaml"))
    assert (after.options, after.env) == (before.options, before.env)
    assert model["speculation"]["method"] == load_fleet(name).fleet.models[0].speculation.method


CONFIG = '{"method": "eagle3", "model": "a/head", "num_speculative_tokens": 3}'
LINE = f"A=1 vllm serve a/b -tp 2 --max-model-len 4096 --enforce-eager --speculative-config '{CONFIG}'"
MODEL = {
    "name": "a/b",
    "model": "a/b",
    "tensor_parallel": 2,
    "engine": {"max_model_len": 4096, "enforce_eager": True},
    "speculation": {"method": "eagle3", "drafter": "a/head", "max_k": 3},
    "env": {"A": "1"},
}
START = LINE.partition("--speculative")[0]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        "$ " + LINE.replace(" --", " \\ \r\n   --"),
        "#!/bin/sh\n# It's ours.\nexport " + LINE.replace("A=1 ", "A=1\nnohup ") + " > log 2>&1 &",
        "M=a/b; export A=1 && " + LINE.replace("A=1 ", "").replace("a/b", '"${M}"') + " | tee log",
        LINE.replace("vllm serve", "python3 -m vllm.entrypoints.openai.api_server --model"),
        LINE.replace("a/b -tp 2", "--tensor_parallel_size 2 a/b").replace("len 4096", "len=4096"),
        START + "--speculative_config " + json.dumps(CONFIG),
        START + "-sc '{method: eagle3, model: a/head, num_speculative_tokens: 3}'",
        START + "--speculative-config.method eagle3 -sc.model=a/head -sc.num_speculative_tokens 3",
        START + "--spec-method eagle3 --spec-model a/head --spec-tokens 3",
        f"```bash\n{LINE}\n```",
    ],
)
def test_a_command_converts_however_it_was_pasted(text):
    assert converted(text)[0] == converted(stdin=text.encode("utf-16"))[0] == MODEL


@pytest.mark.parametrize("first", [[], ["--"]])
def test_a_command_converts_as_separate_words(first):
    assert converted(*first, *START.split(), "--speculative-config", CONFIG)[0] == MODEL


def test_lists_switches_and_nested_options_keep_their_meaning(tmp_path):
    (tmp_path / "c.yaml").write_text("model: a/b\nmax-num-seqs: 4\nseed: 1\n")
    model, _ = converted(
        f"vllm serve --config {tmp_path}/c.yaml --seed -1 -O3 --no-enable-prefix-caching --revision 1e10 "
        "--cudagraph-capture-sizes 1 2 -cc.custom_ops+ a,b --chat-template '{{ $x }}' -ep"
    )
    assert model["engine"] == {
        "max_num_seqs": 4,
        "seed": -1,
        "optimization_level": 3,
        "enable_prefix_caching": False,
        "revision": "1e10",
        "cudagraph_capture_sizes": [1, 2],
        "compilation_config": {"custom_ops": ["a", "b"]},
        "chat_template": "{{ $x }}",
        "enable_expert_parallel": True,
    }


def test_the_options_that_take_lists_are_vllm_s():
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    actions = make_arg_parser(FlexibleArgumentParser())._actions
    assert {action.dest for action in actions if action.nargs in ("+", "*")} == set(LIST_FLAGS)


def test_whatever_is_dropped_is_named_and_no_key_is_written():
    result = run(
        "convert",
        "--json",
        "cd /srv; HF_TOKEN=sesame VLLM_API_KEY=sesame HIP_VISIBLE_DEVICES=0 PATH=$PATH:/x vllm serve a/b "
        "--port 9000 --api-key sesame --hf-token=sesame --root-path /x --served-model-name one two",
    )
    assert "sesame" not in result.output
    assert json.loads(result.stdout)["fleet"]["models"] == [
        {"name": "one", "aliases": ["two"], "model": "a/b"}
    ]
    named = "`cd` HF_TOKEN VLLM_API_KEY HIP_VISIBLE PATH 9000 --api-key --hf-token --root-path"
    for dropped in named.split():
        assert dropped in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no `vllm serve"),
        ("vllm serve -tp 2", "found no model"),
        ("vllm serve $(touch ran)", "shell variable or command"),
        ('vllm serve a/b --seed "`touch ran`"', "--seed holds a shell variable"),
        ("vllm serve a/b --chat-template 'open", "quote on line 1 is never closed"),
        ("vllm serve a/b\n  --seed 1", "--seed begins a command"),
        ("vllm serve a/b -tensor-parallel-size 2", "two dashes"),
        ('vllm serve a/b -sc {"method":"ngram"}', "lost its quotes"),
        ("""vllm serve a/b -sc '{"method": "medusa", "model": "a/c"}'""", "'medusa' is not supported"),
        ("A=xxxxxxxx;" + "A=$A$A$A$A$A$A$A$A;" * 20, "once it is expanded"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_never_run(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run("convert", text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "method", "drafter", "expected"),
    [
        ("/models/GLM-4.7-FP8", "mtp", "zai-org/GLM-4.7", {"method": "mtp"}),
        ("zai-org/GLM-4.7", "glm4_moe_mtp", "zai-org/GLM-4.7", {"method": "mtp"}),
        ("google/gemma-4-31B-it", "mtp", "a/head", {"method": "gemma4_mtp", "drafter": "a/head"}),
        ("a/tuned", "mtp", "a/tuned-assistant", {"method": "gemma4_mtp", "drafter": "a/tuned-assistant"}),
    ],
)
def test_mtp_with_a_model_is_gemma_s_only_for_a_gemma(target, method, drafter, expected):
    model, notes = converted("vllm", "serve", target, "-sc", json.dumps({"method": method, "model": drafter}))
    assert model["speculation"] == expected
    assert (f"the drafter {drafter} is dropped" in notes) == (drafter not in (target, *expected.values()))


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        ("--tensor-parallel 4", "tensor_parallel", 4),
        ("--hf-overrides '{\"a\": 1}' --hf-overrides '{\"b\": 2}'", "engine", {"hf_overrides": {"b": 2}}),
        ("--code-revision 1.10", "engine", {"code_revision": "1.10"}),
        ("--hf-overrides.a 2K", "engine", {"hf_overrides": {"a": 2048}}),
        ("--spec-model ~/head", "speculation", {"drafter": "~/head"}),
        (
            "-sc.method ngram -sc.prompt_lookup_max 1",
            "speculation",
            {"method": "ngram", "engine": {"prompt_lookup_min": 1, "prompt_lookup_max": 1}},
        ),
    ],
)
def test_an_option_means_what_it_means_to_vllm(options, key, expected):
    assert converted(f"vllm serve a/b {options}")[0][key] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-model-length 8", "no option `max_model_length`; did you mean `max_model_len`"),
        ('-sc \'{"method": "ngram"}\' -sc.num_speculative_tokens 3', "given whole and by dotted keys"),
        ("--middleware a.Guard --middleware a.Log", "--middleware is given more than once"),
        ("--spec-method ngram --spec-tokens 0", "max_k"),
    ],
)
def test_an_option_that_would_change_its_meaning_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        run("convert", f"vllm serve a/b {options}")


@pytest.mark.parametrize(
    "text",
    [
        "export K1=sesame; vllm serve a/b --api-key other $K1",
        "export MORE='--api-key sesame'; vllm serve a/b $MORE",
        "export TAIL=sesame-77; vllm serve a/b --api-key=sk-$TAIL",
        "export A=sesame; vllm serve a/b &\nvllm serve a/c --hf-token $A",
        "vllm serve a/b --api-k sesame --hf-tok sesame",
        "vllm serve a/b --api sesame",
        "vllm serve a/b --hf-token 1 sesame",
        "vllm serve --config keys.yaml",
        "DB_PWD=sesame https_proxy=http://me:sesame@proxy vllm serve a/b",
        'vllm serve a/b --model-loader-extra-config \'{"s3": {"secret_key": "sesame"}}\'',
        "KEY+=sesame; vllm serve a/b",
        "docker run -e HF_TOKEN=sesame image vllm serve a/b",
    ],
)
def test_no_secret_is_written_or_shown_however_it_was_given(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.yaml").write_text("model: a/b\napi-key: [sesame]\nhf_token: sesame\n")
    result = CliRunner().invoke(app, ["convert", text])
    assert result.exit_code == 0 or isinstance(result.exception, UserError)
    assert "sesame" not in f"{result.output} {result.exception}"


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("vllm serve a/b --api-key k", "asks for no key until you set SPECFLEET_API_KEY"),
        ("VLLM_API_KEY=$KEY vllm serve a/b", "asks for no key until you set SPECFLEET_API_KEY"),
        ("vllm serve a/b --ssl-certfile c.pem", "plain HTTP until you pass `specfleet serve --tls-cert"),
        ("vllm serve a/b --ssl-cert-reqs 2", "checks no client's certificate"),
        ("vllm serve a/b --uds /run/v.sock", "any user of the host can reach"),
        ("vllm serve a/b --h11-max-header-count 9", "within its own limits"),
    ],
)
def test_a_dropped_protection_is_named_with_what_its_loss_means(text, note):
    model, notes = converted(text)
    assert (model, note in notes) == ({"name": "a/b", "model": "a/b"}, True)
