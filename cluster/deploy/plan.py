"""What an update will do to each model and pool, and what that will cost its clients."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cluster.deploy.fit import Need, Room
from cluster.deploy.running import Deployed
from configs.errors import UserError
from serve.protocol.endpoint import GATEWAY_APPLICATION

Action = Literal["add", "replace", "adjust", "retry", "keep", "remove"]
"""`replace` loads weights again, `adjust` changes running replicas, and `retry` is for one that failed."""


@dataclass(frozen=True)
class Change:
    application: str
    action: Action
    need: Need
    least: int
    most: int


@dataclass
class UpdatePlan:
    actions: dict[str, Action]
    """By application."""
    surging: list[str] = field(default_factory=list)
    """Applications with one replica, and with room for its replacement to start beside it."""
    removes_first: bool = False
    downtime: list[str] = field(default_factory=list)

    def to(self, *actions: Action) -> list[str]:
        return [name for name, action in self.actions.items() if action in actions]


def plan_for(changes: Sequence[Change], running: Mapping[str, Deployed], room: Room) -> UpdatePlan:
    """Raises the shortfall, if the fleet would not fit."""
    plan = UpdatePlan({change.application: change.action for change in changes})
    leaving = [
        each for name, each in running.items() if name not in plan.actions and name != GATEWAY_APPLICATION
    ]
    plan.actions |= dict.fromkeys((each.name for each in leaving), "remove")
    plan.downtime += [
        f"{each.name} is not in the file, so it will be removed" for each in leaving if not each.need.is_pool
    ]
    if not _fits(changes, running, room, surging=[]):
        plan.removes_first = True
        room = copy.deepcopy(room)
        for each in leaving:
            for replica in each.placed:
                room.release(replica.node_id, each.need.gpus, each.need.memory)
        _place(changes, running, room, surging=[])
    for change in changes:
        old = running.get(change.application)
        if change.action != "replace" or not old or min(old.running, change.most) != 1:
            continue
        if _fits(changes, running, room, [*plan.surging, change.application]):
            plan.surging.append(change.application)
        elif not change.need.is_pool:
            cause = "it has one replica, and no room for a second"
            plan.downtime.append(f"{change.need.name} will be down while it loads: {cause}")
    return plan


def _fits(changes: Sequence[Change], running: Mapping[str, Deployed], room: Room, surging: list[str]) -> bool:
    try:
        _place(changes, running, room, surging)
    except UserError:
        return False
    return True


def _place(
    changes: Sequence[Change], running: Mapping[str, Deployed], room: Room, surging: list[str]
) -> None:
    room, counts = copy.deepcopy(room), {}
    for change in changes:
        each = running.get(change.application)
        placed = each.placed if each else []
        stops_first = change.action == "replace" and change.application not in surging
        staying = [] if stops_first else placed[: change.most]
        for replica in placed:
            if replica in staying:
                room.keep(change.need.name, replica.node_id)
            elif each:
                room.release(replica.node_id, each.need.gpus, each.need.memory)
        if change.action == "replace":  # Serve keeps the count that the policy last chose.
            counts[change.need] = min(max(len(placed), change.least), change.most)
        elif change.action != "keep":
            counts[change.need] = max(0, change.least - len(staying))
    room.take_all(counts)
