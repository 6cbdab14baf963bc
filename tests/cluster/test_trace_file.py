from datetime import datetime

import pytest

from cluster.scaling.trace_file import load_traces
from configs.errors import UserError

CLEAN = "time,requests_per_s,acceptance\n0,1.5,0.8\n60,4,0.5\n"


def loaded(tmp_path, content, models=("chat",)):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_traces(tmp_path / "t.csv", models)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nMonday's traffic;;\n\nTime (s);Requests/s;Acceptance\n0;1,5;80%\n;;\n60;4,0;50 %\n",
        '"acceptance", "note", "RPS", "time",\n0.8, "calm, early", 1.5, 0:00,\n# lunch\n0.5, , 4, 00:01:00,',
        CLEAN.replace("\n0,", "\n2026-01-31 13:30,").replace("\n60,", "\n2026-01-31T13:31:00,"),
        CLEAN.replace("\n0,", "\n1800000000,").replace("\n60,", "\n1800000060,"),
    ],
)
def test_a_trace_is_the_same_however_it_was_saved(tmp_path, content):
    (trace,) = loaded(tmp_path, content)
    assert trace.requests_per_s.tolist() == [1.5] * 6 + [4] * 6
    assert trace.acceptance.tolist() == [0.8] * 6 + [0.5] * 6


def test_rows_shorter_than_a_tick_keep_their_requests(tmp_path):
    (trace,) = loaded(tmp_path, "time,rate\n" + "".join(f"{3 * n},{n}\n" for n in range(9)))
    assert trace.requests_per_s.sum() * 10 == pytest.approx(3 * sum(range(9)))


def test_each_model_gets_its_own_rows_on_one_clock(tmp_path):
    rows = ["13:30:00,a,1", "13:30:10,b,2", "13:30:10,a,3", "13:30:20,b,4"]
    a, b = loaded(tmp_path, "time,model,rate\n" + "".join(f"2026-01-31 {row}\n" for row in rows), ("a", "b"))
    assert (a.requests_per_s.tolist(), b.requests_per_s.tolist()) == ([1, 3, 3], [0, 2, 4])
    assert a.start == b.start == datetime(2026, 1, 31, 13, 30)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with the columns `time` and `requests_per_s`"),
        ("time,rate\n0,1\n", "two rows or more"),
        (
            CLEAN.replace("acceptance", "aceptance"),
            ":1: unknown column `aceptance`; did you mean `acceptance`",
        ),
        (CLEAN.replace("acceptance", "rps"), ":1: two columns mean `requests_per_s`"),
        (CLEAN.replace("1.5", "1,5"), ":2: more cells"),
        (CLEAN.replace("1.5", '"1,500"'), ":2: .*thousands or decimals"),
        *(
            (CLEAN.replace("1.5", bad), ":2: `requests_per_s` should be a number")
            for bad in ("-1", "nan", "")
        ),
        (CLEAN.replace("0.5", "50"), ":3: `acceptance` should be a number from 0 to 1"),
        (CLEAN.replace("0.5", ""), ":3: .*in all of a model's rows"),
        (CLEAN.replace("60", "0"), ":3: .*not after the time on line 2"),
        (CLEAN.replace("60", "01/02/2026 10:00"), ":3: write the time"),
        (CLEAN.replace("60", "2026-01-31 10:00Z"), ":3: .*same form"),
        (CLEAN.replace("60", "86400000"), "above the limit of 31"),
        ("time,model,rate\n0,chta,1\n", ":2: .*did you mean `chat`"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, content)
