"""What differs between drafting methods."""

from dataclasses import dataclass, field
from typing import Literal

Runner = Literal["V1", "V2"]


@dataclass(frozen=True)
class Method:
    vllm_options: dict[str, object]
    """The method's part of vLLM's `--speculative-config`."""
    needs_drafter: bool = True
    """Whether it drafts with a checkpoint of its own."""
    reads_hidden_states: bool = True
    drafts_block: bool = False
    """One pass drafts every position, so K trims what is verified. Otherwise K is the number of passes."""
    runners: tuple[Runner, ...] = ("V1", "V2")
    cpu_env: dict[str, str] = field(default_factory=dict)


METHODS = {
    "mtp": Method({"method": "mtp"}, needs_drafter=False),
    "gemma4_mtp": Method({"method": "mtp"}),
    "eagle3": Method({"method": "eagle3"}),
    "peagle": Method({"method": "eagle3", "parallel_drafting": True}, drafts_block=True, runners=("V1",)),
    "dflash": Method({"method": "dflash"}, drafts_block=True),
    "dspark": Method({"method": "dspark"}, drafts_block=True, runners=("V2",)),
    "draft_model": Method({"method": "draft_model"}, reads_hidden_states=False),
    "ngram": Method(
        {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5},
        needs_drafter=False,
        reads_hidden_states=False,
        # Numba's default threading layer resets OpenMP, which leaves the engine on one thread for good.
        cpu_env={"NUMBA_THREADING_LAYER": "workqueue"},
    ),
}
