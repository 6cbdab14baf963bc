"""One update of a connected cluster: check, stage, roll out, and roll back if a replica fails."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cluster.common import keys
from cluster.common.console import err
from cluster.common.listening import require_guard
from cluster.deploy import listening, rollout, running, staging, survey
from cluster.deploy.connection import Raylet
from cluster.deploy.differences import differences
from cluster.deploy.fit import Room
from cluster.deploy.nodes import Node, live_nodes, visiting
from cluster.deploy.plan import Action, Change, UpdatePlan, plan_for
from cluster.deploy.wanted import WantedEngine, engines_of
from configs.errors import UserError
from configs.models import snapshots
from configs.models.checkpoints import checkpoints_of
from configs.models.memory import cpu_bytes
from configs.schema.credentials import scrubbed
from configs.schema.fleet import K, Model
from configs.schema.keys import Key
from serve import applications
from serve.protocol.endpoint import GATEWAY_APPLICATION
from serve.ray import controller, placement
from serve.ray.deployments import constructor_arguments
from serve.state import live_state, pins, replica_config

_VERBS = {
    "add": "start",
    "replace": "replace, one replica at a time",
    "adjust": "change while it runs",
    "retry": "try again, as it failed to start",
    "keep": "no change",
    "remove": "remove",
}


@dataclass(frozen=True)
class Outcome:
    url: str
    actions: dict[str, Action]
    downtime: list[str]
    """Warnings about what clients will lose, for a while or for good."""
    pinned: dict[str, K]
    """The models whose K stays pinned at another value than the file's."""
    applied: bool
    changes: dict[str, list[str]] = field(default_factory=dict)
    """By application: each key that differs from what runs."""

    def show(self) -> None:
        for name, action in self.actions.items():
            err.print(f"{name}: {_VERBS[action]}")
            for change in self.changes.get(name, ()):
                err.print(f"  {change}")
        for name, k in self.pinned.items():
            err.print(f"{name}: K stays pinned at {k}, as its `k` is unchanged; `specfleet k` sets another")
        for warning in self.downtime:
            err.print(f"warning: {warning}", style="yellow")


def _require_own_serve() -> None:
    import ray

    if placement.is_pod(ray.cluster_resources()):
        raise UserError("KubeRay manages this cluster; apply what `specfleet cluster kubernetes` prints")
    if controller.is_unpatched():
        raise UserError(
            "Ray Serve already runs here, without the settings that place and stop replicas safely; "
            "run `serve shutdown`, deploy this fleet, and then deploy your other applications again"
        )


class Update:
    def __init__(
        self, raylet: Raylet, models: Sequence[Model], options: listening.Options, timeout_s: float
    ) -> None:
        self._raylet, self._models, self._timeout_s = raylet, models, timeout_s
        self._nodes = [node for node in live_nodes() if not node.is_draining]
        self._on_disk = list(map(snapshots.pinned, models))
        self._engines = engines_of(models, self._on_disk)
        self._running = running.deployed()
        self._before = {name: each.run_target() for name, each in self._running.items()}
        self._old_listener = (
            listening.of_gateway(self._before[GATEWAY_APPLICATION])
            if GATEWAY_APPLICATION in self._before
            else None
        )
        gpus = sum(engine.model.gpus * engine.most for engine in self._engines)
        gateways = max(1, min(gpus, max((node.gpus for node in self._nodes), default=0)))
        self._listener = listening.merged(options, self._old_listener, gateways)
        self._targets = self._applications(models)
        self._added = [
            each.name for each in self._engines if not each.is_pool and each.application not in self._running
        ]

    def run(self, new_keys: Sequence[Key], confirm: Callable[[Outcome], bool]) -> Outcome:
        """`confirm` is given the plan before anything changes, and may call it off."""
        _require_own_serve()
        self._require_guarded(new_keys)
        needs = [(engine.need(), checkpoints_of(engine.model)) for engine in self._engines]
        wanted = {
            node: list(dict.fromkeys(each for need, some in needs if need.may_use(node) for each in some))
            for node in self._nodes
        }
        with visiting(self._nodes) as visit:
            facts = visit.ask(survey.facts, {node: (node,) for node in self._nodes})
            self._require_usable_hosts(facts)
            plan = self._plan(facts)
            if self._listener != self._old_listener:
                visit.ask(
                    listening.require_usable, dict.fromkeys(self._nodes, (self._listener, self._old_listener))
                )
            caches = staging.caches(visit, wanted)
            url = listening.url(self._listener, self._nodes[0].address)
            outcome = Outcome(url, plan.actions, plan.downtime, self._pinned(), False, self._changes())
            if not confirm(outcome):
                return outcome
            staging.stage(visit, wanted, caches)
        if new_keys and not self._old_listener:
            keys.publish(new_keys)
        self._roll_out(plan)
        if new_keys:
            keys.publish(new_keys)
        staging.STAGED.write(needs)
        try:
            self._finish(plan)
        except (UserError, KeyboardInterrupt) as error:
            raise UserError(*self._problems(error), "the file's changes stay in force") from None
        return replace(outcome, applied=True)

    def _applications(self, models: Sequence[Model]) -> dict[str, Any]:
        on_disk = [self._on_disk[self._models.index(model)] for model in models]
        return {each.name: each for each in applications.fleet_applications(models, on_disk, self._listener)}

    def _changes(self) -> dict[str, list[str]]:
        changes = {}
        for engine in (each for each in self._engines if each.application in self._before):
            version, *_ = constructor_arguments(self._before[engine.application])
            with contextlib.suppress(UserError):  # Its settings may have been lost.
                changes[engine.application] = differences(replica_config.load(version), engine.model)
        return changes

    def _pinned(self) -> dict[str, K]:
        in_file = {model.name: model.speculation.k for model in self._models if model.speculation}
        return {name: k for name, k in pins.lasting(self._models, self._added).items() if k != in_file[name]}

    def _require_guarded(self, new_keys: Sequence[Key]) -> None:
        listener, old = self._listener, self._old_listener
        require_guard(listener, new_keys or keys.published())
        if self._raylet.serving_port and not old:
            raise UserError("`specfleet serve` is still starting; wait until it is ready")
        if self._raylet.serving_port and old and listening.url(listener, "") != listening.url(old, ""):
            raise UserError("`specfleet serve` keeps its address and its TLS; restart it to change them")

    def _require_usable_hosts(self, facts: Mapping[Node, survey.Facts]) -> None:
        if problems := [f"{node.address}: {text}" for node, fact in facts.items() for text in fact.problems]:
            raise UserError(*problems)
        warnings = survey.differences(facts) + [
            f"{node.address} may get a replica of {engine.name}, "
            f"but its vLLM is built for a {fact.built_for.upper()}"
            for node, fact in facts.items()
            for engine in self._engines
            if engine.need().may_use(node) and engine.model.on_cpu != (fact.built_for == "cpu")
        ]
        for warning in filter(None, (self._raylet.exposure, *warnings)):
            err.print(f"warning: {warning}", style="yellow")

    def _plan(self, facts: Mapping[Node, survey.Facts]) -> UpdatePlan:
        changes = list(map(self._change, self._engines))
        deployed = dict(self._running)
        for change in changes:  # Serve does not know a replica's memory.
            if each := deployed.get(change.application):
                deployed[each.name] = replace(each, need=replace(each.need, memory=change.need.memory))
        room = Room.of(self._nodes, {node.id: fact.free_memory for node, fact in facts.items()})
        plan = plan_for(changes, deployed, room)
        plan.actions[GATEWAY_APPLICATION] = self._action(GATEWAY_APPLICATION)
        if plan.actions[GATEWAY_APPLICATION] == "replace":
            plan.downtime.append("the gateways will restart one by one, and their clients must connect again")
        return plan

    def _change(self, engine: WantedEngine) -> Change:
        memory = 0
        if engine.model.on_cpu:
            named = next(each.model for each in engines_of(self._models) if each.name == engine.name)
            memory = cpu_bytes(named)
        need = engine.need(memory)
        return Change(engine.application, self._action(engine.application), need, engine.least, engine.most)

    def _action(self, name: str) -> Action:
        action = rollout.action_for(self._targets[name], self._before.get(name))
        return "retry" if action == "keep" and self._running[name].has_failed else action

    def _roll_out(self, plan: UpdatePlan) -> None:
        from ray import serve

        if not self._running:
            serve.start(**controller.serve_settings())
        replica_config.store(applications.replica_models(self._models, self._on_disk))
        for name in self._added:  # Crashes of an earlier model of this name must not disable the drafter.
            live_state.crashes(name).erase()
        touched: list[str] = []
        try:
            self._apply(plan, touched)
        except (UserError, KeyboardInterrupt) as error:
            raise UserError(*self._problems(error), self._roll_back(plan, touched)) from None

    def _finish(self, plan: UpdatePlan) -> None:
        """The steps that are never rolled back. After them, the whole fleet serves as the file says."""
        unpinned = pins.follow(self._models, self._added)
        rollout.sync_k([engine.application for engine in self._engines if engine.name in unpinned])
        replica_config.keep_only(applications.replica_models(self._models, self._on_disk))
        rollout.remove([] if plan.removes_first else plan.to("remove"), self._timeout_s)
        # What has not changed may still be down, or halfway through an update whose command was killed.
        rollout.await_health_checks(plan.to("keep"))
        kept = [each for name, each in running.deployed().items() if name in plan.to("keep")]
        if unready := [each.name for each in kept if each.is_updating or (each.wanted and not each.running)]:
            rollout.wait("Waiting for the rest", dict.fromkeys(unready, 1), self._timeout_s)

    def _problems(self, error: UserError | KeyboardInterrupt) -> list[str]:
        problems = error.problems if isinstance(error, UserError) else ["interrupted"]
        return [scrubbed(problem, self._models) for problem in problems]

    def _apply(self, plan: UpdatePlan, touched: list[str]) -> None:
        if plan.removes_first:
            touched += [GATEWAY_APPLICATION, *plan.to("remove")]
            staying = {engine.name for engine in self._engines if engine.application in self._running}
            if models := [model for model in self._models if model.name in staying]:
                rollout.submit([self._applications(models)[GATEWAY_APPLICATION]])
            rollout.remove(plan.to("remove"), self._timeout_s)
        least = {engine.application: self._expected(engine, plan) for engine in self._engines}
        least[GATEWAY_APPLICATION] = len(self._nodes) * self._listener.gateways
        changed = plan.to("add", "replace", "adjust", "retry")
        # A running gateway is updated last, so that it lists a new model only once that model generates.
        last = (
            [GATEWAY_APPLICATION]
            if GATEWAY_APPLICATION in self._running and (GATEWAY_APPLICATION in changed or plan.removes_first)
            else []
        )
        for names in ([name for name in changed if name not in last], last):
            touched += names
            if names:
                rollout.submit([self._targets[name] for name in names], plan.surging)
                rollout.wait("Deploying", {name: least[name] for name in names}, self._timeout_s)

    def _expected(self, engine: WantedEngine, plan: UpdatePlan) -> int:
        """A new version must generate once, even if it may then scale to zero."""
        if engine.scales_to_zero and plan.actions[engine.application] == "adjust":
            return 0
        before = self._running.get(engine.application)
        return min(max(engine.least, before.running if before else 0), engine.most)

    def _roll_back(self, plan: UpdatePlan, touched: Sequence[str]) -> str:
        added = [name for name in dict.fromkeys(touched) if name not in self._before]
        changed = [name for name in dict.fromkeys(touched) if name in self._before]
        try:
            rollout.remove(added, self._timeout_s)
            rollout.submit([self._before[name] for name in changed], plan.surging)
            if healthy := [self._running[name] for name in changed if not self._running[name].has_failed]:
                rollout.wait("Rolling back", {each.name: each.running for each in healthy}, self._timeout_s)
        except UserError as error:
            return f"rolling back failed too: {'; '.join(self._problems(error))}"
        except KeyboardInterrupt:
            return "interrupted while rolling back; see `specfleet cluster verify`"
        return (
            "rolled back: the cluster runs what it ran before" if self._before else "nothing was left running"
        )
