"""What a fleet is compared with."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from configs.errors import UserError
from configs.schema.fleet import K_LIMIT, Model, Speculation
from configs.schema.pool import pool_cores
from serve.engine.options import Options, engine_environment, plain_options, speculative_config, stock_options

DEFAULT_RIVALS = "none,vllm:1,vllm:3,vllm:5,vllm:7,table"
_WITHOUT_K = ("none", "table", "colocated", "colocated:all")


@dataclass(frozen=True)
class Rival:
    kind: str
    """`none`, `vllm`, `ngram` and `table` are plain `vllm serve`. `pinned` is the fleet itself.

    `colocated` is the fleet with its drafter beside the target, and `colocated:all` gives that every core.
    """
    k: int = 0

    @classmethod
    def parse(cls, word: str) -> "Rival":
        word = word.strip().lower()
        if word in _WITHOUT_K:
            return cls(word)
        if match := re.fullmatch(r"(vllm|ngram|pinned):(\d{1,2})", word):
            rival = cls(match[1], int(match[2]))
            lowest_k = 0 if rival.kind == "pinned" else 1
            if lowest_k <= rival.k <= K_LIMIT:
                return rival
        raise UserError(f"{word!r} is no rival; use {', '.join(_WITHOUT_K)}, vllm:K, ngram:K or pinned:K")

    @classmethod
    def parse_all(cls, words: Iterable[str]) -> tuple["Rival", ...]:
        return tuple(dict.fromkeys(map(cls.parse, words)))

    def __str__(self) -> str:
        return self.kind if self.kind in _WITHOUT_K else f"{self.kind}:{self.k}"

    @property
    def is_colocated(self) -> bool:
        return self.kind.startswith("colocated")

    def beside(self, model: Model) -> Model:
        """Move the drafter from the pool to the target. Only `colocated:all` gets the pool's cores too."""
        assert model.speculation
        speculation = model.speculation.model_copy(update={"placement": "colocated", "pool": None})
        kept = model if self.kind == "colocated:all" else on_its_own_cores(model)
        return kept.model_copy(update={"speculation": speculation})

    def launch(self, model: Model, best_k_by_batch: Mapping[int, int]) -> tuple[Model, Options]:
        """The model as this rival runs it, and its `vllm serve` options."""
        if model.speculation and model.speculation.is_separate:
            model = self.beside(model)
        if self.kind == "ngram":
            model = model.model_copy(update={"speculation": Speculation(method="ngram")})
        # On a CPU, stock vLLM speculates wrongly and slowly, so there a rival gets our worker's patches.
        options = plain_options(model) if model.on_cpu else stock_options(model)
        if self.kind == "none" or model.speculation is None:
            return model, options
        config = speculative_config(model.speculation, self.k or max(1, *best_k_by_batch.values()))
        if self.kind == "table":
            config["num_speculative_tokens_per_batch_size"] = table(best_k_by_batch)
        return model, options | {"speculative_config": config}


TABLE = Rival("table")


def on_its_own_cores(model: Model) -> Model:
    """Fix the target's thread count at what it has beside its pool, so that it stays without the pool."""
    if not pool_cores(model):
        return model
    threads = {"OMP_NUM_THREADS": engine_environment(model)["OMP_NUM_THREADS"]}
    return model.model_copy(update={"env": model.env | threads})


def table(best_k_by_batch: Mapping[int, int]) -> list[tuple[int, int, int]]:
    """vLLM's table of (first batch size, last, K). Ranges meet at the geometric mean of measured sizes."""
    batches = sorted(best_k_by_batch)
    ends = [
        int((small * large) ** 0.5) for small, large in zip(batches, [*batches[1:], batches[-1]], strict=True)
    ]
    starts = [1, *(end + 1 for end in ends[:-1])]
    return [
        (start, end, best_k_by_batch[batch]) for start, end, batch in zip(starts, ends, batches, strict=True)
    ]
