"""How `convert` reads a script, beside what bash gives to a `vllm` that only records it."""

import json
import random
import shutil
import subprocess

import pytest

from cluster.convert.conversion import converted
from cluster.convert.script import Script
from configs.errors import UserError

RECORDER = f"""#!{shutil.which("bash")}
printf '%s\\0' "$@" > "$RECORDS/$2.arguments"
{shutil.which("env")} -0 > "$RECORDS/$2.env"
"""
NAMES = ("A", "B", "N", "MORE")

PLAIN = (
    *("A=1", "B='x  y'", "N=4", "export A=2", "export N", 'export B="$N-$N"', "export A=3 B=$A", "A=5 N=$A"),
    *("MORE='--seed 3 --enforce-eager'", 'MORE="$MORE -O3"', "MORE=", "export MORE=$MORE", "unset A"),
    *("set -e", "set -eo pipefail", "# it's (not) a; command \\", "", "echo 'vllm serve no' > log"),
    *("cd . || exit 1", "cd . && export A=6", "A=7 &", "export A=8 && echo &", "A=9 true", "N=2; A=a#b # c"),
)
OTHER = (
    *("MORE=(--seed 4)", "MORE+=' --seed 5'", "MORE[0]=-O1", "if false; then\nN=8\nfi", "false && N=8"),
    *("true || export A=0", "[ -n '' ] && export A=0", "missing && export A=0", "(\nN=8\n)", "N=8 | echo"),
    *("f() {\nN=8\n}", "for N in 1 2; do :; done", "while false; do\nexport A=0\ndone", "echo | export A=0"),
    *("case x in y)\nN=8;; esac", ": <<END\nN=8\nEND", "set -a", "set -- --seed 6", "declare -x A=0"),
    *("export -n A", "read N <<< 8", "printf -v N 8", "eval N=8", "let N=8", "((N=8))", "echo $((N=8))"),
    *(": ${MORE:=-O2}", 'echo "${MORE:=-O2}"', ". ./more", "IFS=e", "exit", "exec true", "time export A=0"),
    *("export A=${A:-7}", "export A=$(echo 1)", "export A=`echo 1`", "export B=$'a\\tb'", "export B=~"),
)
BEFORE = ("", "", "", "A=0 ", "N=1 B=$N ", "env A=$N ", "nohup ", "export B=1 && ", "echo ", "env -u A ")
OPTIONS = (
    *("-tp $N", '-tp "${N}"', "$MORE", '--chat-template "$B"', '--chat-template=a\\ b\'$B\'"\\$\\n\\""'),
    *('--hf-overrides "{\\"a\\": $N}"', "\\\n  --max-num-seqs 8", "--revision ''", "--revision $B", "-ep"),
    *('"${MORE[@]}"', '"$@"', "--revision mor*", "--cudagraph-capture-sizes {1,2}", "--revision ${N:-2}"),
)
AFTER = ("", "", " &", " > log 2>&1 &", " 2>&1 | cat", " # --seed 9", "; N=3", " < /dev/null")


def random_script(luck):
    lines = ["A=0 B=b N=1 MORE="]
    for index in range(luck.randint(1, 2)):
        lines += [luck.choice(OTHER if luck.random() < 0.1 else PLAIN) for _ in range(luck.randint(0, 5))]
        options = " ".join(luck.sample(OPTIONS[: 15 if luck.random() < 0.3 else 10], luck.randint(0, 3)))
        lines.append(f"{luck.choice(BEFORE)}vllm serve m{index} {options}{luck.choice(AFTER)}")
    return "\n".join(lines) + "\n"


@pytest.fixture
def given_by_bash(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").write_text(RECORDER)
    (tmp_path / "bin/vllm").chmod(0o700)
    for program in ("cat", "env", "nohup", "true"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    (tmp_path / "more").write_text("export A=0 N=8\n")

    def run(script):
        env = {"PATH": str(tmp_path / "bin"), "RECORDS": str(tmp_path)}
        command = [shutil.which("bash"), "--norc", "-c", script]
        subprocess.run(command, cwd=tmp_path, env=env, input="", capture_output=True, timeout=60)
        servers = []
        for path in sorted(tmp_path.glob("*.arguments")):
            pairs = (line.partition("=") for line in path.with_suffix(".env").read_text().split("\0"))
            variables = {name: value for name, _, value in pairs if name in NAMES}
            servers.append((path.read_text().split("\0")[1:-1], variables))
            path.unlink()
        return servers

    return lambda script: run(f"trap wait EXIT\n{script}")


def read(script):
    """None if it is refused."""
    try:
        converted(script)
    except UserError:
        return None
    return [(server.arguments, server.env) for server in Script.read(script).servers]


def test_a_random_script_gives_what_bash_gives_or_is_refused(given_by_bash):
    luck = random.Random(0)
    scripts = {script: read(script) for script in (random_script(luck) for _ in range(400))}
    accepted = {script: servers for script, servers in scripts.items() if servers}
    assert 100 < len(accepted) < 300
    for script, servers in accepted.items():
        assert servers == given_by_bash(script), script


@pytest.mark.parametrize("line", PLAIN)
def test_a_plain_line_is_read_as_by_bash(line, given_by_bash):
    script = f"A=0 N=1 MORE=\n{line}\nvllm serve m -tp $N $MORE\n"
    assert read(script) == given_by_bash(script) != []


@pytest.mark.parametrize("line", OTHER)
def test_a_line_that_only_a_shell_can_follow_is_refused(line):
    assert read(f"N=1 MORE=\n{line}\nvllm serve m -tp $N $MORE\n") is None


SCRIPT = """#!/usr/bin/env bash
# Starts the chat model (don't forget the token).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit 1
source ~/venv/bin/activate
pkill -f "vllm serve" || true

export HF_TOKEN="${HF_TOKEN:?}"
export LD_LIBRARY_PATH=/opt/rocm/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export VLLM_ROCM_USE_AITER=1   # faster
unset http_proxy
MODEL="org/chat"
TP=4
COMMON="--max-model-len 8192 --trust-remote-code"

mkdir -p logs && rocm-smi
echo "Starting vllm serve $MODEL"
nohup uv run vllm serve "$MODEL" \\
    --port "${PORT:-8000}" \\
    --tensor-parallel-size $TP $COMMON \\
    --hf-overrides '{
      "a": 1
    }' > "logs/$(date +%F).log" 2>&1 &
echo $! > pid
wait
exit 0
"""


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")])
def test_a_script_as_people_write_them_converts(text):
    assert converted(text).fleet["models"] == [
        {
            "name": "org/chat",
            "model": "org/chat",
            "tensor_parallel": 4,
            "engine": {"max_model_len": 8192, "trust_remote_code": True, "hf_overrides": {"a": 1}},
            "env": {"VLLM_ROCM_USE_AITER": "1"},
        }
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('A=(-tp 4); vllm serve org/m "${A[@]}"', r"line 1: `\(` is shell syntax that is not read; give the"),
        ("N=1\nif false; then\n N=2\nfi\nvllm serve org/m -tp $N", "line 2: `if` is not read"),
        ("A=-ep\nA+=' -tp 2'\nvllm serve org/m $A", r"line 2: `A\+=` is not read"),
        ("source .env\nvllm serve org/m", "line 1: `source` is not read"),
        ("grep -q gfx950 f && export A=1\nvllm serve org/m", "line 1: `grep` decides whether this runs"),
        ("exec vllm serve org/m\nvllm serve org/n", "line 2: `exec` decides whether this runs"),
        ("vllm serve org/m\ndocker exec box vllm serve org/n", "line 2: .* through `docker`"),
        ("docker run --env-file .env vllm/vllm-openai org/m", "--env-file is not read"),
        ("export A=1; sudo vllm serve org/m", "through `sudo`"),
        ("vllm serve org/m \\ # why\n -tp 2", "a backslash must end its line"),
        ("vllm serve org/m \\\n # -ep \\\n -tp 2", "-tp begins a command"),
        ("vllm serve org/m \\\n> --enforce-eager", "line 2: `>` is shell syntax"),
        ("vllm serve org/m --api-key <key> -tp 2", "`<` is shell syntax"),
        ('vllm serve org/m --port 80 "$@"', "a shell variable or command follows --port"),
        ("vllm serve org/m --api-key k $MORE", "a shell variable or command follows --api-key"),
        ("vllm serve org/m --headless $MORE", "--headless holds a shell variable"),
        ("vllm serve org/m --port 80 \u2013tp 2", "--port takes one value, and 3 follow it"),
        ("export AITER=${AITER:-1}; vllm serve org/m", "AITER holds a shell variable"),
        ("vllm serve org/m --download-dir ~/models", "--download-dir holds .*`~`"),
        ("vllm serve /models/snapshots/*", "--model holds .*wildcard"),
        ("cd /srv && vllm serve --config c.yaml", "write its full path"),
        ("true;" * 1001, "more than 1,000 commands"),
        ("A=" + "x" * 2000 + "; echo " + "$A " * 1000, "once it is expanded"),
    ],
    ids=lambda value: json.dumps(value[:40]),
)
def test_what_is_not_understood_is_refused_by_name(text, message):
    with pytest.raises(UserError, match=message):
        converted(text)


@pytest.mark.parametrize(
    "text",
    [
        "docker run -e A=1 vllm/vllm-openai-rocm /data/m -tp 2",
        "docker pull vllm/vllm-openai\nsudo docker run -itd --rm --ipc=host --device /dev/kfd "
        "-p8000:8000 --env=A=1 "
        "-v ~/.cache:/root/.cache -v /data/:/models:ro vllm/vllm-openai:latest --model=/models/m -tp 2",
        "export A=1 B=2; podman run -e A -e C rocm/vllm vllm serve /data/m -tp 2",
        "docker container run --entrypoint vllm -eA=1 image serve /data/m -tp 2",
        "docker run -e A=1 --entrypoint /bin/bash vllm/vllm-openai -lc 'N=2; vllm serve /data/m -tp $N'",
        "A=1 bash -lc 'vllm serve /data/m -tp 2'",
    ],
)
def test_a_server_in_a_container_or_an_inner_shell_is_read_with_its_variables(text):
    assert converted(text).fleet == converted("A=1 vllm serve /data/m -tp 2").fleet
