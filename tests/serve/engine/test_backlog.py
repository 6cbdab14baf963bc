from serve.engine.instructions import Span
from serve.engine.sources.backlog import Backlog

BLOCKS = {"a": [1, 2, 3], "b": [1, 2, 4], "c": [2, 5]}


def backlog_after(*steps):
    backlog = Backlog(4, BLOCKS.__getitem__)
    backlog.admit(steps[0][0])
    for write, drafter_runs in steps:
        backlog.record([write], drafter_runs)
    return backlog


def test_catching_up_begins_where_sleep_did_and_keeps_to_its_budget():
    backlog = backlog_after((Span("a", 0, 3), True), (Span("a", 3, 9), False), (Span("a", 9, 10), False))
    assert backlog.missed(Span("a", 10, 11)) == 7
    assert backlog.catch_up([("a", 10)], budget=5) == [Span("a", 3, 8)]
    assert not backlog.is_current("a")
    assert backlog.catch_up([("a", 10)], budget=5) == [Span("a", 8, 10)]
    assert backlog.is_current("a")


def test_a_prefix_cached_asleep_is_read_from_its_first_stale_block():
    backlog = backlog_after((Span("a", 0, 6), True), (Span("a", 6, 9), False))
    backlog.admit(Span("b", 8, 10))
    assert backlog.catch_up([("b", 8)], budget=99) == [Span("b", 4, 8)]


def test_a_prefix_cached_awake_or_caught_up_costs_nothing():
    for drafter_ran in (True, False):
        backlog = backlog_after((Span("a", 0, 9), drafter_ran))
        backlog.catch_up([("a", 9)], budget=99)
        backlog.admit(Span("b", 8, 10))
        assert backlog.is_current("b")


def test_a_block_that_is_reused_asleep_turns_stale():
    backlog = backlog_after((Span("a", 0, 9), True))
    backlog.admit(Span("c", 0, 5))
    backlog.record([Span("c", 0, 5)], drafter_runs=False)
    backlog.admit(Span("b", 8, 10))
    assert backlog.missed(Span("b", 8, 10)) == 4


def test_a_request_that_is_behind_stays_behind_while_others_are_drafted():
    backlog = backlog_after((Span("a", 0, 5), False), (Span("a", 5, 6), True))
    assert backlog.missed(Span("a", 6, 7)) == 6
