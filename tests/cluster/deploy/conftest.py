import pytest

from tests.serve.ray import fake_store


@pytest.fixture
def kv(monkeypatch):
    fake_store.install(monkeypatch)
