"""The policies that Serve's controller calls. Serve copies this module, so what they share is in `board`."""

from typing import Any

from ray.serve.config import AutoscalingContext

from serve.autoscaling import board
from serve.autoscaling.scaler import Scaler, Terms


class FollowPolicy:
    def __init__(self, **terms: Any) -> None:
        self._scaler = Scaler(Terms.model_validate(terms))

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        return self._scaler.replicas(context), {}


class OnEveryNode:
    def __init__(self, each: int) -> None:
        self._each = each

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        nodes = board.nodes(context.current_time)
        return self._each * len(nodes) if nodes else context.target_num_replicas, {}
