"""Like CUDA graphs, for a CPU: a small pass is recorded once, and then replayed without its Python.

A recording keeps its tensors, so views and allocations vanish from it and only the kernels are left.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata

from serve.engine.patches.install import patch

MAX_TOKENS = 32  # Each size keeps its own activations, and larger passes gain little.
_ALLOCATORS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)

Kernel = Callable[[], object]
_replayed: WeakSet["_Graphs"] = WeakSet()


def launch(kernel: Kernel) -> None:
    """Run a kernel that torch does not dispatch, in such a way that a recording sees it."""
    if isinstance(recorder := _get_current_dispatch_mode(), _KernelRecorder):
        recorder.kernels.append(kernel)
    kernel()


def replay_small_passes(model: torch.nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, Attention)]
    for layer in layers:
        patch(layer, "use_direct_call", True)  # Lets a recording see the kernels inside.
    if layers:
        patch(model, "forward", _Graphs(model.forward, layers[0].layer_name))


def forget_recordings() -> None:
    """They point to the packed weights that they were recorded with."""
    for each in _replayed:
        each.forget()


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, torch.Tensor]
    kernels: list[Kernel]
    output: torch.Tensor


class _Graphs:
    def __init__(self, forward: Callable[..., torch.Tensor], layer: str) -> None:
        self._forward = forward
        self._layer = layer
        self._by_tokens: dict[int, _Graph | None] = {}
        _replayed.add(self)

    def forget(self) -> None:
        self._by_tokens.clear()

    def __call__(self, input_ids: torch.Tensor, positions: torch.Tensor, **others: Any) -> torch.Tensor:
        batch = None if any(value is not None for value in others.values()) else self._batch(len(positions))
        if batch is None or self._by_tokens.get(len(positions), True) is None:
            return self._forward(input_ids, positions, **others)
        if (graph := self._by_tokens.get(len(positions))) is None:
            return self._record(input_ids, positions, batch)
        graph.inputs["input_ids"].copy_(input_ids)
        graph.inputs["positions"].copy_(positions)
        for name, tensor in batch.items():
            graph.inputs[name].set_(tensor)  # Their shapes vary, so kernels are pointed at the new ones.
        for kernel in graph.kernels:
            kernel()
        return graph.output.clone()

    def _batch(self, tokens: int) -> dict[str, torch.Tensor] | None:
        """The tensors that tell attention about this batch, if the pass is of a kind that can be replayed."""
        context = get_forward_context()
        if tokens > MAX_TOKENS or not isinstance(context.attn_metadata, dict):
            return None
        metadata: Any = context.attn_metadata.get(self._layer)
        if type(metadata) is not CPUAttentionMetadata or metadata.num_actual_tokens != tokens:
            return None
        if any(other is not metadata for other in context.attn_metadata.values()):
            return None
        values = {field.name: getattr(metadata, field.name) for field in fields(metadata)}
        values["slot_mapping"] = context.slot_mapping[self._layer]
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def _record(
        self, input_ids: torch.Tensor, positions: torch.Tensor, batch: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        context = get_forward_context()
        aliases = {name: tensor.new_empty(0).set_(tensor) for name, tensor in batch.items()}
        inputs = {"input_ids": input_ids.clone(), "positions": positions.clone()}
        metadata = replace(context.attn_metadata[self._layer], **aliases)
        context = replace(
            context,
            attn_metadata=dict.fromkeys(context.attn_metadata, metadata),
            slot_mapping=dict.fromkeys(context.slot_mapping, metadata.slot_mapping),
        )
        with override_forward_context(context), _KernelRecorder(list(aliases.values())) as recorder:
            output = self._forward(**inputs)
        graph = _Graph(inputs | aliases, recorder.kernels, output)
        self._by_tokens[len(positions)] = graph if recorder.replayable else None
        return output.clone()


class _KernelRecorder(TorchDispatchMode):
    def __init__(self, repointed: list[torch.Tensor]) -> None:
        super().__init__()
        self._repointed = _storages(repointed)
        self.kernels: list[Kernel] = []
        self.replayable = True

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = partial(op._op, *args, **(kwargs or {}))
        result = kernel()
        if result is None or op._schema.is_mutable:
            self.kernels.append(kernel)
        elif op.overloadpacket in _ALLOCATORS:
            pass
        elif (results := _storages(result)) and results <= _storages((args, kwargs)):
            if results & self._repointed:  # A replay would leave this view on the old batch's tensor.
                self.replayable = False
        elif isinstance(result, torch.Tensor) and torch.Tag.dynamic_output_shape not in op.tags:
            self.kernels.append(lambda: result.copy_(kernel()))
        else:
            self.replayable = False  # Python may branch on this value.
        return result


def _storages(tree: object) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
