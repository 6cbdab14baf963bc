import json

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from tests.configs.checking import write


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An operator's, with a personal SSH key, a hub token and an API key."""
    (home := tmp_path / "home").mkdir()
    (home / ".ssh").mkdir()
    (home / ".ssh" / "id_ed25519").write_text("ssh-sesame")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    monkeypatch.setenv("SPECFLEET_API_KEY", "key-sesame-0123456789")
    for name in ("VLLM_API_KEY", "HF_TOKEN_PATH", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def written(home, tmp_path, monkeypatch):
    """Runs `cluster write`, which contacts no host. What it said is in `written.said`."""
    monkeypatch.chdir(tmp_path)

    def run(hosts, *flags, folder=tmp_path, **model):
        (tmp_path / "hosts").write_text(hosts, encoding="utf-16")
        words = ["cluster", "write", "hosts", write(folder, **model), "--json", *flags]
        run.said = json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)
        return yaml.safe_load((tmp_path / run.said["file"]).read_text())

    return run
