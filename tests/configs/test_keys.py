import pytest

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
