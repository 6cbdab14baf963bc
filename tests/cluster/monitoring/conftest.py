import pytest


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("GRAFANA_URL", "GRAFANA_TOKEN", "SPECFLEET_URL", "SPECFLEET_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
