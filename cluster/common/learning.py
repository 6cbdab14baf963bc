"""Steering a running fleet's learning, and waiting for the result."""

import time

from cluster.common.client import FleetClient
from cluster.common.console import err
from configs.errors import UserError
from serve.protocol.reports import FleetReport, LearningState

POLL_S = 2.0
START_TIMEOUT_S, SWAP_TIMEOUT_S = 120, 300


def states_of(report: FleetReport, name: str | None) -> tuple[str, list[LearningState]]:
    by_name = {each.name: [r.learning for r in each.replicas if r.learning] for each in report.models}
    found = [(each, states) for each, states in by_name.items() if states and name in (None, each)]
    if len(found) > 1:
        raise UserError(f"say which model: {', '.join(each for each, _ in found)}")
    if not found:
        raise UserError(f"no running replica of {name or 'any model'} has `learn` under `speculation`")
    return found[0]


def run_round(client: FleetClient, name: str) -> LearningState:
    """Starts a round, or follows the one that is running, until its result is in use."""
    _, (before, *_) = states_of(client.report(), name)
    ended = max((each.number for each in before.rounds if each.outcome != "running"), default=0)
    client.learn(name, "start_round")
    deadline, shown = time.monotonic() + START_TIMEOUT_S, ""
    while True:
        time.sleep(POLL_S)
        _, (state, *_) = states_of(client.report(), name)
        if not (new := [each for each in state.rounds if each.number > ended]):
            if time.monotonic() > deadline:
                raise UserError("no round has begun; see `specfleet status`, and log.txt under `learn.dir`")
        elif new[0].outcome != "running":
            return _settled(client, name)
        elif new[0].note != shown:
            err.print(shown := new[0].note)


def roll_back(client: FleetClient, name: str) -> LearningState:
    _, (state, *_) = states_of(client.report(), name)
    if not state.round:
        raise UserError(f"{name} already drafts with its fleet file's own drafter")
    client.learn(name, "roll_back")
    return _settled(client, name, unless_at=state.round)


def _settled(client: FleetClient, name: str, unless_at: int | None = None) -> LearningState:
    """Waits until every replica drafts with the round that the history names."""
    deadline = time.monotonic() + SWAP_TIMEOUT_S
    while True:
        _, states = states_of(client.report(), name)
        promoted = [each.number for each in states[0].rounds if each.outcome == "promoted"]
        in_use = {each.round for each in states}
        if len(in_use) == 1 and unless_at not in in_use and states[0].round >= max(promoted, default=0):
            return states[0]
        if time.monotonic() > deadline:
            raise UserError("not every replica has changed its drafter; see `specfleet status`")
        time.sleep(POLL_S)
