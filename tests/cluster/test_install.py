"""The README's steps for installing outside a checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
ASK = """
import openai, subprocess, sys
command = [sys.argv[1], "serve", "cpu-tiny", "--port", "0"]
server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
try:
    url = next(line for line in server.stdout if line.startswith("Ready at")).split()[2].rstrip(".")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
        model="chat", messages=question, temperature=0, max_tokens=16
    )
    print(answer.choices[0].message.content)
finally:
    server.terminate()
    server.wait()
"""


def wheel(folder):
    subprocess.run(
        [sys.executable, "-m", "uv", "--system-certs", "build", "--wheel", "-o", folder, ROOT], check=True
    )
    return next(Path(folder).glob("*.whl"))


def git_url(_folder):
    return f"git+file://{ROOT}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_empty_environment_serves_cpu_tiny(package):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTHON"))}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["make", "install", f"VENV={folder}/env", f"PACKAGE={package(folder)}"],
            cwd=ROOT,
            env=env,
            check=True,
        )
        python = f"{folder}/env/bin/python"
        where = subprocess.check_output(
            [python, "-c", "import serve; print(serve.__file__)"], cwd=folder, env=env
        )
        assert where.decode().startswith(folder)
        ask = [ROOT / "tests" / "isolate", python, "-c", ASK, f"{folder}/env/bin/specfleet"]
        assert "Paris" in subprocess.check_output(ask, cwd=folder, env=env, text=True)
