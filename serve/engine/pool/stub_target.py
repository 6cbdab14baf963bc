"""Stands in for the target in a pool's engine, so that vLLM loads and caches the drafter alone."""

from collections.abc import Iterable

import torch
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from serve.engine.options import STUB_ARCHITECTURE

# How the names of the two tables end, in any family's checkpoints.
_EMBEDDINGS, _LM_HEAD = ("embed_tokens.weight", "embeddings.weight"), ("lm_head.weight", "output.weight")


class StubTarget(torch.nn.Module):
    """It has no layers. For a head, it holds the target's two token tables, which the head may borrow."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config
        self._shape, self._dtype = (config.get_vocab_size(), config.get_hidden_size()), config.dtype
        self.model = torch.nn.Module()
        self._has_tables = not vllm_config.speculative_config.uses_draft_model()
        if self._has_tables:
            self.model.embed_tokens = VocabParallelEmbedding(*self._shape)
            self.lm_head = ParallelLMHead(*self._shape)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(input_ids), self._shape[1], dtype=self._dtype, device=input_ids.device)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **_: object) -> torch.Tensor:
        """Only vLLM's warm-up calls this, and `compute_logits`."""
        return self.embed_input_ids(input_ids)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states.new_zeros(len(hidden_states), self._shape[0])

    @staticmethod
    def is_unused_checkpoint_weight(name: str) -> bool:
        return not name.endswith(_EMBEDDINGS + _LM_HEAD)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        if not self._has_tables:
            return
        tables: dict[object, tuple[str, torch.Tensor]] = {}
        for name, weight in weights:
            for ending in _EMBEDDINGS, _LM_HEAD:
                # MTP layers and vision towers have such tables too, deeper in.
                fits = name.endswith(ending) and weight.shape == self._shape
                if fits and (ending not in tables or len(name) < len(tables[ending][0])):
                    tables[ending] = name, weight
        if _EMBEDDINGS not in tables:
            raise ValueError("the target has no plain embeddings for its head; use `placement: colocated`")
        for layer, ending in (self.model.embed_tokens, _EMBEDDINGS), (self.lm_head, _LM_HEAD):
            layer.weight_loader(layer.weight, tables.get(ending, tables[_EMBEDDINGS])[1])


def register() -> None:
    ModelRegistry.register_model(STUB_ARCHITECTURE, StubTarget)
