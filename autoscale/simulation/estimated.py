"""An engine estimated from a device's data sheet and a model's sizes. It has not been checked on a GPU."""

import math
from dataclasses import dataclass, field

from autoscale.simulation.engine import Lengths, Pace, accepted_length
from autoscale.simulation.settling import settled_k
from configs.models.memory import DEFAULT_CPU_KV_BYTES, GPU_BYTES

LAYER_S = 50e-6  # Kernel launches and sampling, for each layer of a pass.
EXCHANGE_S = 20e-6  # For each layer, and each doubling of the ranks.
SPLIT_LOSS = 0.1  # Of the arithmetic, for each doubling of the ranks.

# A pool drafts ahead while its target verifies, for several likely outcomes at once.
POOL_OUTCOMES, POOL_HITS, POOL_LINK_S = 3, 0.8, 0.3e-3


@dataclass(frozen=True)
class Device:
    """The performance that an engine achieves on a device, which is below its data sheet."""

    bytes_per_s: float
    flops: float
    memory_bytes: float
    max_batch: int


# GPUs: 60% of the data sheet's bandwidth and 45% of its dense bfloat16. The CPU: two cores of an EPYC.
DEVICES = {
    "MI355X": Device(0.6 * 8e12, 0.45 * 2517e12, GPU_BYTES["MI355X"], 1024),
    "MI300X": Device(0.6 * 5.3e12, 0.45 * 1307e12, GPU_BYTES["MI300X"], 1024),
    "cpu": Device(20e9, 250e9, DEFAULT_CPU_KV_BYTES, 128),
}


@dataclass(frozen=True)
class Size:
    weight_bytes: float
    active_parameters: float
    layers: float
    kv_bytes: float
    """For each token of context."""
    kv_shards: int = 8
    """Among more ranks than this, the KV cache is copied."""

    def times(self, share: float) -> "Size":
        return Size(
            share * self.weight_bytes, share * self.active_parameters, share * self.layers, kv_bytes=0
        )


@dataclass(frozen=True)
class EstimatedDrafter:
    size: Size
    drafts_block: bool
    acceptance: float
    choices: tuple[int, ...]
    separate: bool = False


@dataclass(frozen=True)
class EstimatedEngine:
    device: Device
    ranks: int
    target: Size
    drafter: EstimatedDrafter | None
    lengths: Lengths
    max_batch: float
    _paces: dict[tuple[int, float], Pace] = field(default_factory=dict, compare=False, repr=False)
    _ks: dict[tuple[int, float], int] = field(default_factory=dict, compare=False, repr=False)

    def pace(self, batch: float, acceptance: float | None) -> Pace:
        if acceptance is None:
            acceptance = self.drafter.acceptance if self.drafter else 0.0
        key = int(batch).bit_length(), acceptance
        if key not in self._paces:
            self._paces[key] = self._pace_at(self._k(key[0], round(acceptance * 20) / 20), acceptance)
        return self._paces[key]

    def step_s(self, batch: float, k: float) -> float:
        seconds = self._pass_s(self.target, self.ranks, batch, 1 + k)
        if not k or not self.drafter:
            return seconds
        if self.drafter.separate:
            return seconds + POOL_LINK_S + (1 - POOL_HITS) * self._draft_s(1, batch, k)
        return seconds + self._draft_s(self.ranks, batch, k)

    def pool_busy(self, batch: float, k: float) -> float:
        """How many drafter replicas, of one GPU each, one target keeps busy."""
        if not (k and self.drafter and self.drafter.separate):
            return 0.0
        running = max(batch, 1)  # A mean below 1 is one request, part of the time.
        return self._draft_s(1, POOL_OUTCOMES * running, k) / self.step_s(running, k) * min(batch, 1)

    def _k(self, doublings: int, acceptance: float) -> int:
        """Asking the controller takes milliseconds, so it is asked once for each doubling of the batch."""
        if not self.drafter:
            return 0
        if (doublings, acceptance) not in self._ks:
            batch = max(round(min(0.75 * 2**doublings, self.max_batch)), 1)
            self._ks[doublings, acceptance] = settled_k(
                self.drafter.choices, batch, self.lengths.context, acceptance, self.step_s
            )
        return self._ks[doublings, acceptance]

    def _pace_at(self, k: int, acceptance: float) -> Pace:
        length = accepted_length(k, acceptance)
        prefill_s = self.lengths.prompt * self._token_s(self.target, self.ranks)
        if k and self.drafter and not self.drafter.separate:
            prefill_s += self.lengths.prompt * self._token_s(self.drafter.size, self.ranks)
        alone_s = self.step_s(1, k) / length
        crowding_s = self.step_s(2, k) / length - alone_s + prefill_s / self.lengths.answer
        return Pace(k, length, alone_s, crowding_s, prefill_s)

    def _draft_s(self, ranks: int, batch: float, k: float) -> float:
        assert self.drafter
        if self.drafter.drafts_block:
            return self._pass_s(self.drafter.size, ranks, batch, 1 + self.drafter.choices[-1])
        return k * self._pass_s(self.drafter.size, ranks, batch, 1)

    def _pass_s(self, size: Size, ranks: int, batch: float, tokens_each: float) -> float:
        """All weights are read, as a mixture of experts' are at any batch worth serving."""
        cache_bytes = batch * self.lengths.context * size.kv_bytes / min(ranks, size.kv_shards)
        reading_s = (size.weight_bytes / ranks + cache_bytes) / self.device.bytes_per_s
        overhead_s = size.layers * (LAYER_S + EXCHANGE_S * math.log2(ranks))
        return overhead_s + reading_s + batch * tokens_each * self._token_s(size, ranks)

    def _token_s(self, size: Size, ranks: int) -> float:
        return 2 * size.active_parameters / self.device.flops / ranks * (1 + SPLIT_LOSS * math.log2(ranks))
