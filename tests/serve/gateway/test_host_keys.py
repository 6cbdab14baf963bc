from serve.gateway.host_keys import HostKeys


def test_a_mounted_keys_file_is_followed_and_a_mistake_in_it_changes_nothing(tmp_path, monkeypatch):
    for name in ("SPECFLEET_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SPECFLEET_METRICS_KEY", "for-prometheus")
    keys, seen = HostKeys(str(tmp_path / "keys")), []
    assert keys.current() == []
    for number, text in enumerate(("keys: [{name: a, key: a}]", "keys: [", "keys: [{name: b, key: b}]")):
        (tmp_path / str(number)).write_text(text)
        (tmp_path / "keys").unlink(missing_ok=True)
        (tmp_path / "keys").symlink_to(str(number))  # As a kubelet updates it.
        first, for_metrics = keys.current()
        seen.append(first.name)
    assert (seen, for_metrics.rights) == (["a", "a", "b"], ("metrics",))
