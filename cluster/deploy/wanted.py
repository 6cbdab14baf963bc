"""The engines that a fleet file asks for."""

from collections.abc import Iterable
from dataclasses import dataclass

from cluster.deploy.fit import Need
from configs.schema.fleet import Model
from configs.schema.pool import PoolModel, pool_model, pool_name, pool_policy, pool_replicas


@dataclass(frozen=True)
class WantedEngine:
    """A model or a pool."""

    name: str
    model: Model
    least: int
    """With a minimum of 0 this is 1, as a replica must still fit."""
    most: int
    scales_to_zero: bool

    @property
    def is_pool(self) -> bool:
        return isinstance(self.model, PoolModel)

    @property
    def application(self) -> str:
        from serve.gateway.model_handle import application_name

        return self.name if self.is_pool else application_name(self.name)

    def need(self, memory: int = 0) -> Need:
        return Need(self.name, self.model.accelerator or "gpu", self.model.gpus, memory, self.is_pool)


def engines_of(models: Iterable[Model], on_disk: Iterable[Model] | None = None) -> list[WantedEngine]:
    """Pools first. Names come from `models`; each engine's `model` comes from `on_disk`, if given."""
    models = list(models)
    targets, pools = [], dict[str, WantedEngine]()
    for model, located in zip(models, on_disk or models, strict=True):
        most = model.autoscale.max_replicas if model.autoscale else 1
        targets.append(
            WantedEngine(model.name, located, max(model.min_replicas, 1), most, not model.min_replicas)
        )
        name, pool = pool_name(model), pool_model(located)
        if name and pool:
            least, policy = pool_replicas(model), pool_policy(model)
            bounds = (policy.max_replicas, not policy.min_replicas) if policy else (least, False)
            pools.setdefault(name, WantedEngine(name, pool, least, *bounds))
    return [*pools.values(), *targets]
