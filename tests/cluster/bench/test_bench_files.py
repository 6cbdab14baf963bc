"""Prompt and trace files, as spreadsheets and other tools save them."""

import json

import pytest

from cluster.bench import workloads
from cluster.bench.scenario import load_trace
from cluster.bench.workloads import load_prompts
from configs.errors import UserError

PROMPTS = [[{"role": "user", "content": text}] for text in ("Hi, you", "a; b")]
TRACE = "version: 1\nphases:\n  - {workload: code-edit, rate: 2, requests: 4}\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'sep=;\r\nid;prompt\r\n1;Hi, you\r\n2;"a; b"\r\n'),
        ("a.csv", 'prompt\r\nHi, you\r\n"a; b"\r\n'),
        ("a.json", json.dumps([{"prompt": "Hi, you"}, "a; b"], indent=2)),
        ("a.jsonl", '# Ours.\n"Hi, you"\n{"messages": [{"role": "User", "content": "a; b"}]}'),
        ("a.jsonl", "\n".join(map(json.dumps, PROMPTS))),
    ],
)
def test_prompts_read_the_same_from_any_tool(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    assert load_prompts(str(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '"x"\n{"prompt": "a", "prompt": "b"}', "a.jsonl:2: .*`prompt` is given twice"),
        ("a.jsonl", '{"promt": "a"}', "did you mean `prompt` for `promt`"),
        ("a.json", '["a", 3]', "a.json: entry 2: expected a `prompt`"),
        ("a.csv", "id;Prompts\n1;a", "did you mean `prompt` for `prompts`"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.xlsx", "PK\x03\x04", "a workbook"),
        ("a.jsonl", '"x"\n' * 300, "larger than the limit"),
    ],
)
def test_an_ambiguous_prompt_file_is_refused_with_its_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(workloads, "MAX_FILE_BYTES", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        load_prompts(str(tmp_path / name))


def test_a_trace_reads_the_same_however_it_was_saved(tmp_path):
    odd = (
        TRACE.replace("1", '"1"').replace("2", "'2'").replace("code-edit", "Code_Edit").replace("\n", "\r\n")
    )
    (tmp_path / "clean.yaml").write_text(TRACE)
    (tmp_path / "odd.yaml").write_bytes(odd.encode("utf-16"))
    assert load_trace(str(tmp_path / "odd.yaml")).phases == load_trace(str(tmp_path / "clean.yaml")).phases
