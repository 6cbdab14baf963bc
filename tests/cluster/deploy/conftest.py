import pytest
from ray.experimental import internal_kv


@pytest.fixture
def kv(monkeypatch):
    """A stand-in for Ray's key-value store."""
    store = {}

    def place(key, namespace):
        return namespace, key if isinstance(key, bytes) else key.encode()

    calls = {
        "get": lambda key, namespace: store.get(place(key, namespace)),
        "put": lambda key, value, namespace: store.update({place(key, namespace): value}),
        "del": lambda key, namespace: store.pop(place(key, namespace), None),
        "list": lambda _, namespace: [key for its, key in store if its == namespace],
    }
    for name, call in calls.items():
        monkeypatch.setattr(internal_kv, f"_internal_kv_{name}", call)
