"""The engines that a fleet file asks for."""

from collections.abc import Iterable
from dataclasses import dataclass

from cluster.common import host
from cluster.common.console import err
from cluster.deploy.fit import Need
from configs.checks.preflight import check_file
from configs.errors import UserError
from configs.load.loading import load_fleet
from configs.models.resolution import resolved
from configs.schema.fleet import Model
from configs.schema.pool import PoolModel, pool_model, pool_name, pool_policy, pool_replicas


@dataclass(frozen=True)
class Engine:
    """A model or a pool."""

    name: str
    model: Model
    least: int
    """With a minimum of 0 this is 1, as a replica must still fit."""
    most: int
    may_sleep: bool

    @property
    def is_pool(self) -> bool:
        return isinstance(self.model, PoolModel)

    @property
    def application(self) -> str:
        from serve.gateway.targets import application_name

        return self.name if self.is_pool else application_name(self.name)

    def need(self, memory: int = 0) -> Need:
        return Need(self.name, self.model.accelerator or "gpu", self.model.gpus, memory, self.is_pool)


def engines_of(models: Iterable[Model], on_disk: Iterable[Model] | None = None) -> list[Engine]:
    """They hold the models of `on_disk`, if it is given, under the names that `models` gives them."""
    models = list(models)
    targets, pools = [], dict[str, Engine]()
    for model, located in zip(models, on_disk or models, strict=True):
        most = model.autoscale.max_replicas if model.autoscale else 1
        targets.append(Engine(model.name, located, max(model.min_replicas, 1), most, not model.min_replicas))
        if (name := pool_name(model)) and (pool := pool_model(located)):
            least, policy = pool_replicas(model), pool_policy(model)
            bounds = (policy.max_replicas, not policy.min_replicas) if policy else (least, False)
            pools.setdefault(name, Engine(name, pool, least, *bounds))
    return [*pools.values(), *targets]


def checked_models(source: str) -> list[Model]:
    accelerator = host.default_accelerator()
    findings = check_file(source, serving_on=accelerator)
    if findings.problems:
        raise UserError(*findings.problems)
    for warning in findings.warnings:
        err.print(f"warning: {warning}", style="yellow")
    return list(map(resolved, load_fleet(source).fleet.defaulting_to(accelerator).models))
