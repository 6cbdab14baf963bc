"""Publishing, against a stand-in for Grafana."""

import json

import pytest

from cluster.bench.servers import free_port
from cluster.monitoring.dashboards import dashboards
from configs.errors import UserError
from tests.cluster.monitoring.live import dashboards_command
from tests.cluster.monitoring.stand_ins import Grafana, listening

SERVICE = "specfleet-service"


@pytest.fixture
def grafana(monkeypatch):
    with listening(server := Grafana()) as address:
        server.url = f"http://{address}"
        monkeypatch.setenv("GRAFANA_URL", server.url)
        monkeypatch.setenv("GRAFANA_TOKEN", f" {Grafana.TOKEN}\r\n")
        yield server


def actions(*flags):
    result = dashboards_command("--json", *flags)
    assert Grafana.TOKEN not in result.output
    return [change["action"] for change in json.loads(result.stdout)["dashboards"]]


def refusal(*flags):
    with pytest.raises(UserError) as caught:
        dashboards_command(*flags)
    assert Grafana.TOKEN not in str(caught.value)
    return str(caught.value)


def next_release(monkeypatch):
    newer = [each | {"description": "Newer."} for each in dashboards()]
    monkeypatch.setattr("cluster.monitoring.dashboards.dashboards", lambda: newer)


def edit(grafana, folder_uid="f0"):
    grafana.save(grafana.dashboards[SERVICE]["dashboard"] | {"refresh": "5m"}, folder_uid, False)


def test_publishing_again_writes_nothing(grafana):
    assert actions() == ["created"] * 3
    assert [folder["title"] for folder in grafana.folders] == ["specfleet"]
    for ours in dashboards():
        assert grafana.dashboards[ours["uid"]]["dashboard"]["panels"] == ours["panels"]
        assert grafana.dashboards[ours["uid"]]["meta"]["folderUid"] == "f0"
    grafana.writes.clear()
    assert actions() == actions("--force") == ["unchanged"] * 3
    assert grafana.writes == []


def test_a_release_updates_them_even_if_grafana_rewrote_what_it_stores(grafana, monkeypatch):
    actions()
    grafana.dashboards[SERVICE]["dashboard"]["schemaVersion"] += 1
    assert actions() == ["unchanged"] * 3
    next_release(monkeypatch)
    assert actions() == ["updated"] * 3
    assert grafana.dashboards[SERVICE]["dashboard"]["description"] == "Newer."
    assert actions() == ["unchanged"] * 3


def test_a_persons_edit_stops_it_until_forced_and_their_folder_is_kept(grafana, monkeypatch):
    actions()
    edit(grafana, grafana.add_folder("Mine")[1]["uid"])
    next_release(monkeypatch)
    grafana.writes.clear()
    assert f"{SERVICE} was edited" in refusal()
    assert grafana.writes == []
    assert "(kept: version 2 in its history)" in dashboards_command("--force").stdout
    stored = grafana.dashboards[SERVICE]
    assert (stored["dashboard"]["refresh"], stored["meta"]["folderUid"]) == ("30s", "f1")


def test_an_edit_in_the_middle_of_publishing_is_not_lost(grafana, monkeypatch):
    actions()
    next_release(monkeypatch)

    def edited_meanwhile(method, *request):
        if method == "POST":
            edit(grafana)
        return grafana(method, *request)

    with listening(edited_meanwhile) as address:
        assert "changed by someone else" in refusal("--grafana", address)
    assert grafana.dashboards[SERVICE]["dashboard"]["refresh"] == "5m"


def test_provisioned_dashboards_are_left_to_their_files(grafana, monkeypatch):
    for ours in dashboards():
        grafana.dashboards[ours["uid"]] = {"dashboard": ours | {"version": 1}, "meta": {"provisioned": True}}
    assert actions() == ["unchanged"] * 3
    next_release(monkeypatch)
    assert "from a provisioning file" in refusal("--force")


def test_grafana_may_stand_under_a_path_and_the_folder_may_exist(grafana):
    grafana.prefix = "/tools/grafana"
    assert "check that this is Grafana's own URL" in refusal()
    grafana.add_folder("Other")
    grafana.add_folder("LLMs / prod")
    assert actions("--grafana", f"{grafana.url}/tools/grafana/", "--folder", "LLMs / prod") == ["created"] * 3
    assert {each["meta"]["folderUid"] for each in grafana.dashboards.values()} == {"f1"}


def test_writing_files_publishes_only_when_asked(grafana, tmp_path):
    assert actions("--out", tmp_path) == []
    assert actions("--out", tmp_path, "--grafana", grafana.url) == ["created"] * 3


@pytest.mark.parametrize(
    ("token", "cause"),
    [("", "set GRAFANA_TOKEN"), ("stale", "check GRAFANA_TOKEN"), (f"{Grafana.TOKEN}\nx", "the token alone")],
)
def test_a_wrong_token_is_named_and_not_shown(grafana, monkeypatch, token, cause):
    monkeypatch.setenv("GRAFANA_TOKEN", token)
    assert cause in refusal()


def test_a_viewer_is_told_which_role_it_needs(grafana):
    grafana.may_edit = False
    assert "Editor role" in refusal()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, "<html>Sign in</html>"), "not as Grafana does"),
        ((502, "<p>This message is a proxy's.</p>"), "HTTP 502"),
        ((200, {"hello": 1}), "not as Grafana does"),
        ((302, "", ("location", "/login?next=x")), "redirects to /login;"),
        ((500, {"message": f"could not use {Grafana.TOKEN}"}), "could not use <hidden>"),
    ],
)
def test_another_server_gets_a_clear_error(grafana, answer, cause):
    with listening(lambda *_: answer) as address:
        assert cause in refusal("--grafana", address)


def test_no_server_gets_a_clear_error(grafana):
    assert refusal("--grafana", f"127.0.0.1:{free_port()}").endswith("Connection refused)")
