"""Gives a running drafter new weights of the same shapes, in place, so that its GPU graphs stay valid."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

from serve.engine.patches.install import patch


@contextlib.contextmanager
def apart_from(target: nn.Module, drafter: nn.Module) -> Iterator[None]:
    """A head may share the target's embeddings and output layer. In here, those take no weights."""
    targets = set(target.parameters())
    shared = [
        (parent, name, layer)
        for parent in drafter.modules()
        for name, layer in parent.named_children()
        if not targets.isdisjoint(layer.parameters(recurse=False))
    ]
    for parent, name, layer in shared:
        parent.add_module(name, sink := nn.Module())
        for each, _ in layer.named_parameters(recurse=False):
            sink.register_parameter(each, parameter := nn.Parameter(torch.empty(0), requires_grad=False))
            patch(parameter, "weight_loader", lambda *_, **__: None, must_exist=False)
    try:
        yield
    finally:
        for parent, name, layer in shared:
            parent.add_module(name, layer)


@torch.inference_mode()
def load_in_place(drafter: Any, folder: str, config: VllmConfig) -> None:
    source = copy.copy(config.speculative_config.draft_model_config)
    source.model, source.revision = folder, None
    loader = get_model_loader(config.speculative_config.draft_load_config or config.load_config)
    # A block drafter fuses some weights into new tensors as it loads, and graphs hold the old ones.
    derived = [
        (module, name, tensor)
        for module in drafter.modules()
        for name, tensor in vars(module).items()
        if isinstance(tensor, torch.Tensor)
    ]
    try:
        with set_current_vllm_config(config):
            drafter.load_weights(loader.get_all_weights(source, drafter))
    finally:
        for module, name, tensor in derived:
            if vars(module)[name] is not tensor:
                vars(module)[name] = tensor.copy_(vars(module)[name])
