"""Where a cluster's secrets go, and that they go away again. No host is contacted: `ssh` is a stand-in."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.launch import daemons, first_deploy, head, sent_files
from cluster.launch.ray_file import BOOTSTRAP, BOOTSTRAP_KEY, FILES
from configs.errors import UserError
from configs.schema.keys import RIGHTS, Key, digest, load_keys

# Runs the command in a home of that address's own, if there is one.
_SSH = """#!/bin/bash
command="${@: -1}" address="${@: -2:1}"
echo "$address $command" >> "$HOSTS/commands"
[ -d "$HOSTS/$address" ] || { echo "No route to host" >&2; exit 255; }
HOME="$HOSTS/$address" bash -c "$command"
"""


def specfleet(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def git(*words):
    return subprocess.check_output(["git", *words], text=True)


def everything_in(folder):
    return "".join(path.read_text() for path in Path(folder).expanduser().rglob("*") if path.is_file())


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    (folder := tmp_path / "simulated-hosts").mkdir()
    (folder / "ssh").write_text(_SSH)
    (folder / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("HOSTS", str(folder))
    return folder


def set_up_this_host(config):
    """As `ray up` does: it copies the folder without deleting anything, and runs the setup."""
    shutil.copytree(config["file_mounts"][FILES], Path(FILES).expanduser(), dirs_exist_ok=True)
    specfleet(*shlex.split(config["setup_commands"][-1])[1:])


def hosts_hub_token():
    asking = '. ~/.specfleet/shell; cat "$HF_TOKEN_PATH"'
    return subprocess.run(["bash", "-c", asking], capture_output=True, text=True).stdout


def test_no_personal_secret_is_sent_unasked_and_keys_go_only_as_digests(written, home):
    Path("keys.yaml").write_text("keys: [{name: shop, key: shop-sesame}]")
    config = written("10.0.0.1", "--keys", "keys.yaml")
    assert (
        "sesame" not in everything_in("cluster.files") + Path(config["auth"]["ssh_private_key"]).read_text()
    )
    assert load_keys(Path("cluster.files/keys")) == [
        Key("default", digest(b"key-sesame-0123456789"), RIGHTS, learn=True),
        Key("shop", digest(b"shop-sesame"), ("generate",)),
    ]
    assert config["head_start_ray_commands"][-1].endswith(f"--keys {FILES}/keys")
    assert written.said["next"] == ["specfleet cluster authorize cluster.yaml", "ray up -y cluster.yaml"]


def test_what_is_asked_for_is_sent_and_named(written, home):
    config = written("10.0.0.1", "--send-hf-token", "--ssh-key", "~/.ssh/id_ed25519")
    assert Path("cluster.files/hf-token").read_text() == "hf_sesame"
    assert config["auth"]["ssh_private_key"] == written.said["ssh_key"] == str(home / ".ssh/id_ed25519")
    assert {*written.said["sent"], ".gitignore"} == {path.name for path in Path("cluster.files").iterdir()}


def test_the_folder_is_closed_to_other_users_and_to_git_even_if_it_was_open(written):
    git("init", "-q")
    Path("cluster.files").mkdir(mode=0o755)
    Path("cluster.files/hf-token").touch(mode=0o644)
    written("10.0.0.1", "--send-hf-token")
    folder = Path("cluster.files")
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    git("add", "-A")
    assert "cluster.yaml" in git("ls-files")
    assert "cluster.files" not in git("ls-files")


def test_a_folder_that_git_tracks_already_gets_no_secret(written):
    git("init", "-q")
    written("10.0.0.1")
    git("add", "--force", "cluster.files")
    with pytest.raises(UserError, match="git rm -r --cached"):
        written("10.0.0.1", "--send-hf-token")
    assert not Path("cluster.files/hf-token").exists()


def test_the_clusters_own_key_is_kept_authorized_once_and_taken_off_again(written, hosts):
    key = Path(written("10.0.0.1\n10.0.0.2")["auth"]["ssh_private_key"])
    public = Path(f"{key}.pub").read_text().strip()
    authorized = hosts / "10.0.0.1/.ssh/authorized_keys"
    authorized.parent.mkdir(parents=True)
    authorized.write_text("ssh-rsa mine, without an end of line")
    with pytest.raises(UserError, match=r"@10\.0\.0\.2: No route to host"):
        specfleet("cluster", "authorize", "cluster.yaml")
    (hosts / "10.0.0.2").mkdir()
    written("10.0.0.1\n10.0.0.2")
    assert specfleet("cluster", "authorize", "cluster.yaml").startswith("2 of 2")
    assert authorized.read_text().splitlines() == ["ssh-rsa mine, without an end of line", public]
    assert public in everything_in(hosts / "10.0.0.2")
    specfleet("cluster", "authorize", "cluster.yaml", "--undo")
    assert authorized.read_text() == "ssh-rsa mine, without an end of line\n"


def test_authorize_names_a_file_of_another_kind(written):
    written("10.0.0.1")
    with pytest.raises(UserError, match=r"fleet\.yaml: expected a `ray up` file"):
        specfleet("cluster", "authorize", "fleet.yaml")


def test_a_secret_that_is_dropped_leaves_the_folder_and_the_hosts(written, home, monkeypatch):
    set_up_this_host(written("10.0.0.1", "--send-hf-token"))
    assert hosts_hub_token() == "hf_sesame"
    monkeypatch.delenv("SPECFLEET_API_KEY")
    set_up_this_host(config := written("10.0.0.1"))
    for folder in (Path("cluster.files"), Path(FILES).expanduser()):
        assert {path.name for path in folder.iterdir()} == {".gitignore", "fleet.yaml", "metrics-key"}
    assert "--keys" not in config["head_start_ray_commands"][-1]
    (home / ".cache/huggingface").mkdir(parents=True)
    (home / ".cache/huggingface/token").write_text("the host's own")
    assert hosts_hub_token() == "the host's own"


def test_a_folder_with_a_key_as_text_works_until_it_is_written_again(written, home):
    Path("cluster.files").mkdir()
    Path("cluster.files/api-key").write_text("old-sesame")
    Path("cluster.files/hf-token").write_text("hf_old")
    set_up_this_host(
        {"file_mounts": {FILES: "cluster.files"}, "setup_commands": ["specfleet cluster prepare"]}
    )
    assert (first_deploy._api_key_file(generate=True).read_text(), hosts_hub_token()) == (
        "old-sesame",
        "hf_old",
    )
    set_up_this_host(written("10.0.0.1"))
    assert first_deploy._api_key_file(generate=False) is None
    assert not re.search("old-sesame|hf_old", everything_in("cluster.files") + everything_in(FILES))


def test_a_key_that_the_head_made_does_not_come_back_once_replaced(home):
    Path(head.STATE).expanduser().mkdir(parents=True)
    first = first_deploy._api_key_file(generate=True).read_text()
    assert first_deploy._api_key_file(generate=True).read_text() == first
    first_deploy._api_key_file(generate=False)
    assert first_deploy._api_key_file(generate=True).read_text() != first


@pytest.mark.parametrize("variable", ["SPECFLEET_API_KEY", "VLLM_API_KEY"])
def test_a_key_that_the_heads_shell_exports_gets_no_right(written, monkeypatch, variable):
    set_up_this_host(written("10.0.0.1"))
    monkeypatch.setenv(variable, "of-an-earlier-server")
    *sent, for_metrics = first_deploy._keys_in(None, Path(FILES, "keys"))
    assert for_metrics.rights == ("metrics",)
    assert first_deploy._keys_in(None, None) == []  # It does not close a fleet that is open.
    assert [key.sha256 for key in sent] == [digest(b"key-sesame-0123456789")]
    Path(head.STATE).expanduser().mkdir()
    made = first_deploy._api_key_file(generate=True)
    assert first_deploy._keys_in(made, None) == [
        Key("default", digest(made.read_text().strip().encode()), learn=True),
        for_metrics,
    ]


def test_stopping_containers_removes_what_the_launcher_left_on_every_host(written, home, hosts, monkeypatch):
    config = written("10.0.0.1\n10.0.0.2", "--image", "ours", "--name", "trial")
    Path(BOOTSTRAP).expanduser().write_text(json.dumps(config))
    Path(BOOTSTRAP_KEY).expanduser().touch()
    monkeypatch.setattr(daemons, "has_address", lambda _: True)
    monkeypatch.setattr(daemons, "stop", lambda: None)
    monkeypatch.setattr(head, "raylets", list)
    head.stop()
    removals = [f"{address} rm -rf /tmp/ray_tmp_mount/trial" for address in ("10.0.0.1", "10.0.0.2")]
    assert sorted((hosts / "commands").read_text().splitlines()) == removals
    assert not list(home.glob("ray_bootstrap*"))


def test_rays_token_is_removed_from_a_host_unless_it_is_the_operators_machine_too(written, home, monkeypatch):
    monkeypatch.setattr(sent_files, "SHARED_RAY_FOLDER", str(home / "none"))
    (token := home / ".ray/auth_token").parent.mkdir()
    token.touch()
    sent_files.remove_secrets()
    assert not token.exists()
    token.touch()
    written("10.0.0.1")
    sent_files.remove_secrets()
    assert token.exists()


def test_rays_folder_lies_in_one_that_is_ours_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    parent = daemons.rays_folder().parent
    assert (parent.parent, parent.stat().st_mode & 0o777) == (tmp_path, 0o700)
    parent.rmdir()
    parent.symlink_to(tmp_path)
    with pytest.raises(UserError, match="is a link, or another user's"):
        daemons.rays_folder()


def test_public_addresses_need_an_explicit_choice(written):
    assert written("10.0.0.1\n100.64.0.1\n192.168.0.1")["metadata"]["allow_public_addresses"] is False
    with pytest.raises(UserError, match=r"11\.0\.0\.2 is a public address.*--allow-public-addresses"):
        written("10.0.0.1\n11.0.0.2")
    head._require_private_network(written("10.0.0.1\n11.0.0.2", "--allow-public-addresses"))


def test_the_head_refuses_a_public_address_that_was_edited_in_unless_the_file_is_silent(written, capsys):
    config = written("10.0.0.1")
    config["provider"]["worker_ips"] = ["11.0.0.2"]
    with pytest.raises(UserError, match="allow_public_addresses: true"):
        head._require_private_network(config)
    del config["metadata"]["allow_public_addresses"]
    head._require_private_network(config)
    assert "warning: 11.0.0.2 is a public address" in capsys.readouterr().err


def test_prometheus_gets_a_key_that_the_hosts_know_only_by_its_digest(written, home, tmp_path):
    written("10.0.0.1")
    words = ["dashboards", "--out", "monitoring", "--url", "http://10.0.0.1:8000"]
    assert CliRunner().invoke(app, words).exit_code == 0
    (job,) = yaml.safe_load((tmp_path / "monitoring/prometheus/prometheus.yml").read_text())["scrape_configs"]
    key = Path(job["authorization"]["credentials_file"]).read_bytes().strip()
    written("10.0.0.1")
    assert (tmp_path / "cluster.files/metrics-key").read_text() == digest(key)
