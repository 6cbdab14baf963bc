"""The random draws of a seeded request on V1, where a request's nth token uses its generator's nth draw."""

import torch
from vllm.config import VllmConfig

_CPU_SEEDS = 2**31


class Draws:
    """vLLM keeps one generator that only moves forward, which a rejected draft or a failover would upset."""

    def __init__(self, seed: int, config: VllmConfig, device: torch.device) -> None:
        self._seed, self._model = seed, config.model_config
        self._generator = torch.Generator(device).manual_seed(seed)
        self._drawn = 0

    def generator_after(self, tokens: int) -> torch.Generator:
        """A copy of the generator, as it is once the request has generated so many tokens."""
        if tokens < self._drawn:
            self._generator.manual_seed(self._seed)
            self._drawn = 0
        self._skip(tokens - self._drawn)
        self._drawn = tokens
        return torch.Generator(self._generator.device).set_state(self._generator.get_state())

    def cpu_seeds(self, tokens: int, count: int) -> list[int]:
        """On a CPU, each draw is one number, which seeds the noise of a position."""
        seeds: list[int] = torch.randint(
            _CPU_SEEDS, (count,), generator=self.generator_after(tokens)
        ).tolist()
        return seeds

    def _skip(self, draws: int) -> None:
        """Draw as vLLM's sampler does."""
        device, is_fp64 = self._generator.device, self._model.use_fp64_gumbel
        if device.type == "cpu" and not is_fp64:
            torch.randint(_CPU_SEEDS, (draws,), generator=self._generator)
            return
        dtype = torch.float64 if is_fp64 else torch.float32
        noise = torch.empty(self._model.get_vocab_size(), dtype=dtype, device=device)
        for _ in range(draws):
            noise.exponential_(generator=self._generator)
