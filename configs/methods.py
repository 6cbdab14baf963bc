"""What differs between drafting methods."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Method:
    needs_drafter: bool
    vllm_options: dict[str, object]
    """The method's part of vLLM's `--speculative-config`."""
    cpu_env: dict[str, str] = field(default_factory=dict)


METHODS = {
    "draft_model": Method(needs_drafter=True, vllm_options={"method": "draft_model"}),
    "ngram": Method(
        needs_drafter=False,
        vllm_options={"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5},
        # Numba's default threading layer resets OpenMP, which leaves the engine on one thread for good.
        cpu_env={"NUMBA_THREADING_LAYER": "workqueue"},
    ),
}
