"""A stand-in for Ray's key-value store."""

from serve.ray import gcs


class FakeGcs:
    def __init__(self):
        self.values = {}

    def internal_kv_get(self, key, namespace, timeout):
        return self.values.get((namespace, key))

    def internal_kv_put(self, key, value, overwrite, namespace, timeout):
        if overwrite or (namespace, key) not in self.values:
            self.values[namespace, key] = value

    def internal_kv_del(self, key, del_by_prefix, namespace, timeout):
        self.values.pop((namespace, key), None)

    def internal_kv_keys(self, prefix, namespace, timeout):
        return [key for its, key in self.values if its == namespace and key.startswith(prefix)]


def install(monkeypatch):
    fake = FakeGcs()
    monkeypatch.setattr(gcs, "client", lambda: fake)
    return fake
