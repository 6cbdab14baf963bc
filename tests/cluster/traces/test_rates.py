from datetime import datetime

import pytest

from cluster.traces.reading import load_traces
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


def timed(times, heading="time"):
    return f"{heading},rate\n" + "".join(f"{time},2\n" for time in times)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([46083.375 + n / 24 for n in range(72)], ":2: the time 46083.375 looks like a spreadsheet's date"),
        (range(46083, 46097), "spreadsheet's date.*name the column `time_s` if they are seconds"),
        (range(24), "hours or days"),
        (range(168), "hours or days"),
        ([n / 96 for n in range(96)], "hours or days"),
        (["9.00", "9.30", "10.00"], "hours or days"),
        (["0900", "0930", "1000"], "without its separators"),
        ([20260130, 20260131], "without its separators"),
        ([2026013108, 2026013109], "without its separators"),
    ],
)
def test_times_that_look_like_another_unit_are_seconds_only_if_the_heading_says_so(tmp_path, times, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, timed(times))
    (trace,) = loaded(tmp_path, timed(times, "Time (s)"))
    before, last = map(float, list(times)[-2:])
    assert trace.requests_per_s.sum() * 10 == pytest.approx(
        2 * (2 * last - before - float(times[0])), abs=1e-4
    )


@pytest.mark.parametrize(
    "times",
    [
        range(46080, 49680),
        range(46080, 49680, 60),
        range(3600),
        range(1_700_000_000, 1_700_003_600),
        range(1_800_000_000_000, 1_800_003_600_000, 60_000),
    ],
)
def test_an_hour_in_seconds_or_in_unix_milliseconds_lasts_an_hour(tmp_path, times):
    (trace,) = loaded(tmp_path, timed(times))
    assert trace.requests_per_s.tolist() == pytest.approx([2] * 360)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (timed([time, time]), ":2: write the time")
            for time in ("01-02-2026", "01.02.2026", "2026-01-31 13.30", "1:30 PM", "5m", "2026-W05", "")
        ),
        (timed([0, 60], "time (ms)"), "no other unit is read"),
        (timed(["23:00", "00:00"]), "give dates if they pass midnight"),
        *((timed([0, cell, 120]), ":3: write the time") for cell in ("#N/A", "#VALUE!", "########")),
        ("0,1\n60,2\ntime,rate\n120,3\n180,4\n", ":1: a row stands above the header"),
        ('time,rate,note\n0,1,"\n60,9,\n120,1,"\n180,1,\n', ":4: a quote that ends here has taken in"),
        ("time,rate,\n0,1,5\n60,2,5\n", ":2: more cells"),
        ("time\trate\tacceptance\n0\t1.500\t0,8\n60\t900\t0,5\n", ":2: .*thousands or decimals"),
        ("time;rate\n0;1,500\n60;900.5\n", ":2: .*thousands or decimals"),
        *(
            (f"time,rate,{name}\n0:00,1,1\n1:00,2,1\n", f":1: .*`{name}`")
            for name in ("date", "prompt_tokens", "unit", "duration_s", "served_model_name", "accept_pct")
        ),
    ],
)
def test_what_could_be_misread_or_lost_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, content)


@pytest.mark.parametrize("first", ["region", ""])
def test_another_column_loses_no_row_and_is_named(tmp_path, first, capsys):
    (trace,) = loaded(tmp_path, f"{first},time,rate\n#1,0,1\n# 2,60,2\n")
    assert trace.requests_per_s.tolist() == [1] * 6 + [2] * 6
    assert ("the column `region` is not read" in capsys.readouterr().err) == bool(first)
