"""The stored answers, as Speculators' trainer reads them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from speculators.train.data import BaseDataset

from cluster.train.run import Folder, Sample


class Samples(BaseDataset):
    def __init__(self, folder: Folder, samples: Sequence[Sample], taps: int, tokens: int, dtype: Any) -> None:
        self._folder, self._samples, self._taps = folder, samples, taps
        super().__init__(tokens, dtype)

    def __len__(self) -> int:
        return len(self._samples)

    def frequencies(self) -> Counter[int]:
        """How often each token occurs in the answers."""
        counts: Counter[int] = Counter()
        for sample in self._samples:
            with safe_open(self._folder.sample(sample.number), "pt") as file:
                counts.update(file.get_tensor("token_ids")[sample.prompt_tokens :].tolist())
        return counts

    def _compute_approx_lengths(self) -> list[int]:
        return [sample.tokens for sample in self._samples]

    def _get_raw_data(self, index: int) -> dict[str, Any]:
        sample = self._samples[index]
        stored = load_file(self._folder.sample(sample.number))
        return {
            "input_ids": stored["token_ids"],
            "hidden_states": stored["hidden_states"][:, : self._taps].flatten(1),
            "verifier_last_hidden_states": stored["hidden_states"][:, -1],
            "loss_mask": torch.arange(sample.tokens) >= sample.prompt_tokens,
        }
