"""A pool's vLLM engine. vLLM loads the drafter, splits it and gives it a KV cache; we choose its passes."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.system_utils import set_process_title
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from serve.engine.arguments import parse_options
from serve.engine.pool import stub_target
from serve.engine.workers.draft_loop import run_pass
from serve.protocol.drafts import DrafterCapacity, Guess, Pass, Row

CANDIDATES = 4
CPU_ROWS_AHEAD = 6  # On a CPU each further row slows the whole pass; on a GPU it is nearly free.

stub_target.register()  # Workers import this module too, for `PoolCalls`.


class PoolEngine:
    def __init__(self, options: Mapping[str, object], title: str) -> None:
        set_process_title(title)
        config = AsyncEngineArgs.from_cli_args(parse_options(options)).create_engine_config()
        self._core = EngineCore(config, Executor.get_class(config), log_stats=False)
        self.capacity = DrafterCapacity(*self._call("pool_capacity"))
        for tokens in 1, 2, 1:  # First passes compile, and a target should not wait for that.
            self.run(Pass([Row(0, [0] * tokens, bytes(tokens * self.capacity.state_bytes))], [[1]], [(1, 1)]))

    def run(self, work: Pass) -> list[Guess]:
        guesses: list[Guess] = self._call("pool_pass", work)
        return guesses

    def shutdown(self) -> None:
        self._core.shutdown()

    def _call(self, method: str, *arguments: object) -> Any:
        return self._core.model_executor.collective_rpc(method, args=arguments)[0]


class PoolCalls:
    """The `worker_extension_cls`: vLLM mixes it into the worker."""

    model_runner: Any

    def pool_capacity(self) -> DrafterCapacity:
        runner = self.model_runner
        proposer, limits = runner.drafter, runner.scheduler_config
        rows, state_bytes = min(limits.max_num_seqs, proposer.max_num_tokens), 0
        if proposer.pass_hidden_states_to_model:
            combiner = getattr(proposer.model.model, "fc", None)
            width = proposer.hidden_size if combiner is None else combiner.input_size
            state_bytes = width * proposer.dtype.itemsize
        return DrafterCapacity(
            blocks=runner.kv_cache_config.num_blocks * runner.cache_config.block_size // self._block_size(),
            block_size=self._block_size(),
            reach=min(runner.model_config.max_model_len, proposer.draft_model_config.max_model_len),
            vocabulary=runner.model_config.get_vocab_size(),
            state_bytes=state_bytes,
            tokens=proposer.max_num_tokens,
            rows=rows,
            rows_ahead=min(rows, CPU_ROWS_AHEAD) if runner.device.type == "cpu" else rows,
        )

    @torch.inference_mode()
    def pool_pass(self, work: Pass) -> list[Guess]:
        runner, width = self.model_runner, max(map(len, work.tables))
        copy_kv_cache_blocks_inplace(runner.kv_caches, len(runner.kv_caches[0]), work.copies)
        tables = [table + [0] * (width - len(table)) for table in work.tables]
        blocks = torch.tensor(tables, dtype=torch.int32).to(runner.device)
        return run_pass(runner.drafter, work.rows, blocks, self._block_size(), CANDIDATES)

    def _block_size(self) -> int:
        """The attention kernel's, which may be a part of the scheduler's."""
        return int(self.model_runner.input_batch.block_table[0].block_size)
