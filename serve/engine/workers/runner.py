"""The base of the adapters that carry out the scheduler's instructions on vLLM's two model runners."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank

from configs.errors import UserError
from serve.engine.attention_limits import AttentionLimits, limits_of
from serve.engine.instructions import Instructions, instructions_in, report_states
from serve.engine.patches.install import patch
from serve.engine.workers.hidden_states import last_rows
from serve.engine.workers.step_timer import StepTimer


class RunnerAdapter:
    """On its own it serves an engine without a drafter, whose hidden states are recorded."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._instructions: Instructions | None = None
        self._scheduled: dict[str, int] = {}
        self._states: dict[str, bytes] = {}
        runs_ahead = runner.device.type == "cuda" and runner.vllm_config.scheduler_config.async_scheduling
        self._timer = StepTimer() if runs_ahead else None
        self._is_first_rank = get_tensor_model_parallel_rank() == 0

    def expose_layers(self, layers: Sequence[int]) -> None:
        """Have the target return the hidden states of these layers."""
        model = self._runner.get_model()
        if not hasattr(model, "set_aux_hidden_state_layers"):
            raise UserError(
                f"vLLM cannot give the inner layers of {type(model).__name__}, which a head reads"
            )
        model.set_aux_hidden_state_layers(tuple(layers))
        patch(self._runner, "use_aux_hidden_state_outputs", True)

    def after_cache_init(self) -> None:
        """Called once the runner has its KV cache and its attention backends."""

    def attention_limits(self) -> AttentionLimits:
        groups = chain.from_iterable(self._runner.attn_groups)
        return limits_of(group.get_metadata_builder() for group in groups)

    def begin_step(self, step: Any) -> None:
        self._instructions, self._scheduled = instructions_in(step), step.num_scheduled_tokens

    def before_sampling(self) -> None:
        wanted = self._instructions and self._instructions.state_rows
        # Every rank has the same states, and only the first one's output is read.
        self._states = self._hidden_states(wanted) if wanted and self._is_first_rank else {}

    def end_step(self, output: Any) -> None:
        if self._timer and self._instructions:
            self._timer.report_with(output)
        if self._states:
            report_states(getattr(output, "model_runner_output", output), self._states)

    def _hidden_states(self, wanted: Mapping[str, int]) -> dict[str, bytes]:
        """Both runners keep them from the forward pass until sampling. V2 keeps its batch with them."""
        state = self._runner.execute_model_state
        batch = getattr(state, "input_batch", None) or self._runner.input_batch
        layers = state.aux_hidden_states or [state.hidden_states]
        return last_rows(layers, batch.req_ids, self._scheduled, wanted)


def expose_no_layers(runner: Any) -> None:
    """For a pool's stub target, which has no layers. Call it before the model is loaded."""
    patch(runner, "use_aux_hidden_state_outputs", False)
