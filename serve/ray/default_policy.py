"""Serve's default autoscaling policy, made to run outside its controller and on simulated time."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray.serve import autoscaling_policy
from ray.serve.config import AutoscalingContext

# The controller adds the delays and the scaling factors with this private wrapper.
_policy: Callable[[AutoscalingContext], tuple[int, dict[str, Any]]] = (
    autoscaling_policy._apply_autoscaling_config(autoscaling_policy.default_autoscaling_policy)
)


def decide(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The number of replicas at `context.current_time`, and the policy's next state."""
    clock = SimpleNamespace(time=lambda: context.current_time)  # Ray's delays read `time.time()` instead.
    with mock.patch.object(autoscaling_policy, "time", clock):
        return _policy(context)
