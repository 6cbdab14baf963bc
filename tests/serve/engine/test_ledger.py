from serve.engine.instructions import Span
from serve.engine.sources.backlog import Ledger, Write

BLOCKS = {"a": [1, 2, 3], "b": [1, 2, 4], "c": [2, 5]}


def ledger_after(*steps):
    ledger = Ledger(4, BLOCKS.__getitem__)
    ledger.admit(steps[0][0])
    for write, drafter_runs in steps:
        ledger.record([write], drafter_runs)
    return ledger


def test_catching_up_begins_where_sleep_did_and_keeps_to_its_budget():
    ledger = ledger_after((Write("a", 0, 3), True), (Write("a", 3, 9), False), (Write("a", 9, 10), False))
    assert ledger.missed(Write("a", 10, 11)) == 7
    assert ledger.catch_up([("a", 10)], budget=5) == [Span("a", 3, 8)]
    assert not ledger.is_current("a")
    assert ledger.catch_up([("a", 10)], budget=5) == [Span("a", 8, 10)]
    assert ledger.is_current("a")


def test_a_prefix_cached_asleep_is_read_from_its_first_stale_block():
    ledger = ledger_after((Write("a", 0, 6), True), (Write("a", 6, 9), False))
    ledger.admit(Write("b", 8, 10))
    assert ledger.catch_up([("b", 8)], budget=99) == [Span("b", 4, 8)]


def test_a_prefix_cached_awake_or_caught_up_costs_nothing():
    for drafter_ran in (True, False):
        ledger = ledger_after((Write("a", 0, 9), drafter_ran))
        ledger.catch_up([("a", 9)], budget=99)
        ledger.admit(Write("b", 8, 10))
        assert ledger.is_current("b")


def test_a_block_that_is_reused_asleep_turns_stale():
    ledger = ledger_after((Write("a", 0, 9), True))
    ledger.admit(Write("c", 0, 5))
    ledger.record([Write("c", 0, 5)], drafter_runs=False)
    ledger.admit(Write("b", 8, 10))
    assert ledger.missed(Write("b", 8, 10)) == 4


def test_a_request_that_is_behind_stays_behind_while_others_are_drafted():
    ledger = ledger_after((Write("a", 0, 5), False), (Write("a", 5, 6), True))
    assert ledger.missed(Write("a", 6, 7)) == 6
