"""Tells a drafter the noise with which the target will sample, and measures whether drafts gain by it.

A sharp drafter gains. A vague one can lose, since the noise sways it more than it sways the target.
"""

import copy
import math
import secrets

import torch
from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from serve.engine.draws import Draws
from serve.protocol.drafts import Draft, Noise, NoiseKind

MEMORY_DRAFTS = 1000


class SharedNoise:
    def __init__(self, scheduler: Scheduler, kind: NoiseKind | None) -> None:
        self.is_shared = True
        self._scheduler, self._kind = scheduler, kind
        self._gain = 0.0  # How many more of the recent drafts began rightly with the noise than without.
        self._draws: dict[str, Draws] = {}

    def admit(self, request: Request) -> None:
        """Only a seed makes the noise known in advance, so a sampled request without one gets one."""
        if self._kind and request.sampling_params.sampling_type == SamplingType.RANDOM:
            params = request.sampling_params = copy.copy(request.sampling_params)  # Choices may share them.
            params.seed = secrets.randbits(63)
            vars(params).pop("sampling_type", None)  # A cached property.

    def of(self, name: str) -> Noise | None:
        """For the request's next draft, and the one after it, which a pool prepares."""
        request = self._scheduler.requests[name]
        params, count = request.sampling_params, 2 * (self._scheduler.num_spec_tokens + 1)
        if not self._kind or params.sampling_type != SamplingType.RANDOM_SEED:
            return None
        if self._kind == "murmur3":
            keys = list(range(request.num_tokens - 1, request.num_tokens - 1 + count))
        else:
            if name not in self._draws:
                self._draws[name] = Draws(params.seed, self._scheduler.vllm_config, torch.device("cpu"))
            keys = self._draws[name].cpu_seeds(request.num_output_tokens, count)
        top_k = params.top_k if params.top_k > 0 else math.inf
        return Noise(
            self._kind,
            params.seed,
            keys,
            params.temperature,
            top_k,
            params.top_p,
            params.min_p,
            self.is_shared,
        )

    def observe(self, drafts: list[tuple[Draft, int]]) -> None:
        """Each of the step's drafts, with the token that the target sampled at its first position."""
        for draft, truth in drafts:
            if draft.rival is not None:
                lead = (draft.tokens[0] == truth) - (draft.rival == truth)
                self._gain += (lead if self.is_shared else -lead) - self._gain / MEMORY_DRAFTS
        self.is_shared = self._gain >= 0

    def forget(self, request: str) -> None:
        self._draws.pop(request, None)
