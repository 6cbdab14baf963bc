"""Ray Serve's default autoscaling policy, from Ray's own code, on simulated time. No cluster starts."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext

from autoscale.replicas import Claim
from autoscale.simulation.deployment import Deployment, Service
from autoscale.simulation.fleet import simulate
from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.traces import TICK_S
from serve.ray import default_policy

_AGGREGATES: dict[str, Callable[[Iterable[float]], float]] = {"mean": fmean, "max": max, "min": min}


def under_ray_default(service: Service, settings: Mapping[str, Any], seed: int) -> SimulationResult:
    """`settings` are fields of Ray's `AutoscalingConfig`."""
    bounds = {"min_replicas": service.policy.min_replicas, "max_replicas": service.policy.max_replicas}
    config = AutoscalingConfig(**{**bounds, **settings})
    return simulate([service], seed=seed, autoscaler=lambda: _RayDefault(config))[0]


class _RayDefault:
    """Does what Serve's controller does around the policy: the look-back window, and the bounds."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._ongoing: deque[float] = deque(maxlen=max(round(config.look_back_period_s / TICK_S), 1))
        self._aggregate = _AGGREGATES[config.aggregation_function]
        self._state: dict[str, Any] = {}

    def __call__(self, now_s: float, deployment: Deployment) -> Claim:
        config, replicas = self._config, deployment.replicas
        self._ongoing.append(deployment.ongoing)
        context = AutoscalingContext(
            deployment_id=None,
            deployment_name=deployment.service.name,
            app_name=None,
            current_num_replicas=replicas.ready,
            target_num_replicas=replicas.asked,
            running_replicas=[],
            total_num_requests=self._aggregate(self._ongoing),
            total_queued_requests=replicas.queued,
            aggregated_metrics=None,
            raw_metrics=None,
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state=self._state,
            last_scale_up_time=None,
            last_scale_down_time=None,
            current_time=now_s,
            config=config,
        )
        wanted, self._state = default_policy.decide(context)
        wanted = min(max(wanted, config.min_replicas), config.max_replicas)
        return Claim(0, deployment.service.gpus_each, replicas.asked, wanted, config.min_replicas, False)
