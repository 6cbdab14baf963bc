import pytest

from cluster.launch.sent_files import keys_file
from configs.errors import UserError
from configs.schema.keys import Key, digest, load_keys

SECRET = "sk-never-shown"
FILE = f"""keys:
  - {{name: app, key: {SECRET}}}
  - name: ops
    sha256: {digest(b"other").upper()}
    may: Steer, metrics
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_keys_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "keys.yaml").write_text(FILE, encoding, newline=newline)
    assert load_keys(tmp_path / "keys.yaml") == [
        Key("app", digest(SECRET.encode()), ("generate",)),
        Key("ops", digest(b"other"), ("metrics", "steer")),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SECRET, "expected `keys:`"),
        (f"keys: [{SECRET}]", "an entry has only"),
        (f"keys: [{{name: a, key: {SECRET}", "not valid YAML"),
        (f"keys: [{{key: {SECRET}}}]", "`name`"),
        (f"keys: [{{name: a, sha256: {SECRET}}}]", "64 hexadecimal"),
        (f"keys: [{{name: a, key: {SECRET}, may: metric}}]", "metrics"),
        (f"keys: [{{name: a, key: {SECRET}}}, {{name: b, key: {SECRET}}}]", "b has the same key as a"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(tmp_path, text, cause):
    (tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(UserError, match=cause) as refusal:
        load_keys(tmp_path / "keys.yaml")
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("models", ["[chat, 7]", "chat, 7"])
def test_a_keys_models_survive_the_trip_to_a_cluster(tmp_path, models):
    (file := tmp_path / "keys.yaml").write_text(f"keys:\n- name: a\n  key: b\n  models: {models}\n")
    (key,) = load_keys(file)
    file.write_bytes(keys_file([key]).data)
    assert (key.models, load_keys(file)) == (("chat", "7"), [key])


@pytest.mark.parametrize("models", ["", "[]", "''"])
def test_an_empty_list_of_models_is_not_taken_for_all(tmp_path, models):
    (file := tmp_path / "keys.yaml").write_text(f"keys:\n- name: a\n  key: b\n  models: {models}\n")
    with pytest.raises(UserError, match="a has no `models`"):
        load_keys(file)


@pytest.mark.parametrize("tokens", ["100000", "100,000", "100_000", "'100000'"])
def test_limits_and_priority_read_as_typed_and_survive_the_trip_to_a_cluster(tmp_path, tokens):
    fields = f"  tokens-per-minute: {tokens}\n  max_concurrent: 2\n  priority: Batch\n"
    (file := tmp_path / "keys.yaml").write_text(f"keys:\n- name: a\n  key: b\n{fields}")
    (key,) = load_keys(file)
    file.write_bytes(keys_file([key]).data)
    assert (key.limits, key.priority, load_keys(file)) == ((2, 0, 100_000), "batch", [key])


@pytest.mark.parametrize(
    "line", ["max_concurrent: 0", "requests_per_minute: -1", "tokens_per_minute: 1,5", "priority: low"]
)
def test_a_limit_that_could_be_misread_is_refused_by_name(tmp_path, line):
    (file := tmp_path / "keys.yaml").write_text(f"keys:\n- name: a\n  key: b\n  {line}\n")
    with pytest.raises(UserError, match=line.partition(":")[0]):
        load_keys(file)
