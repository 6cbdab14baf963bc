"""When `deploy` goes ahead, and when it says that it has succeeded. Serve is a stand-in."""

import io
from types import SimpleNamespace

import pytest
from ray import serve

from cluster.commands import deploy
from cluster.deploy import rollout
from cluster.deploy.update import Outcome
from configs.errors import UserError
from configs.schema.keys import Key


class Terminal(io.StringIO):
    def isatty(self):
        return True


def outcome(*downtime):
    return Outcome("http://127.0.0.1:8000", {}, list(downtime), {}, applied=False)


@pytest.mark.parametrize("stdin", [None, io.StringIO(), io.StringIO("y\n")])
def test_without_a_terminal_downtime_is_refused_and_all_else_goes_ahead(monkeypatch, stdin):
    monkeypatch.setattr("sys.stdin", stdin)
    assert deploy.is_accepted(outcome())
    with pytest.raises(UserError, match="add --yes"):
        deploy.is_accepted(outcome("m will be down"))


@pytest.mark.parametrize(("answer", "is_accepted"), [("y\n", True), ("n\n", False), ("\n", False)])
def test_on_a_terminal_downtime_needs_a_yes(monkeypatch, answer, is_accepted):
    monkeypatch.setattr("sys.stdin", Terminal(answer))
    assert deploy.is_accepted(outcome("m will be down")) == is_accepted


def test_a_model_that_does_not_go_in_time_is_not_reported_as_removed(monkeypatch):
    monkeypatch.setattr(rollout, "POLL_S", 0.01)
    monkeypatch.setattr(serve, "delete", lambda *_, **__: None)
    monkeypatch.setattr(serve, "status", lambda: SimpleNamespace(applications={"model-m": None}))
    with pytest.raises(UserError, match="model-m has not gone"):
        rollout.remove(["model-m"], timeout_s=0.05)


def test_an_exported_key_guards_a_cluster_without_keys_and_is_never_passed_over_in_silence(capsys):
    old, new = [Key("default", "old")], [Key("default", "new")]
    assert deploy.adopted(new, [], is_foreground=False) == new
    assert deploy.adopted(old, old, is_foreground=False) == deploy.adopted([], old, False) == []
    assert not capsys.readouterr().err
    for present, is_foreground, said in ((old, False, "pass --keys"), ([], True, "stays open")):
        assert deploy.adopted(new, present, is_foreground) == []
        assert said in " ".join(capsys.readouterr().err.split())
