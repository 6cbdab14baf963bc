"""Gives every K its full GPU graphs on V2, within three times the graphs that stock vLLM captures.

vLLM's own way to change K, a table by batch size, captures a whole set for each K, for a block drafter too.
And its dispatch lets one K's graph hide another's, so that a quarter of the batches find none.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from autoscale.speculation.graphs import Graphs
from serve.engine.capabilities import block_lengths
from serve.engine.patches.install import patch, patched
from serve.engine.workers.short_blocks import SHORT_MANAGER, ShortBlocks

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
MOST_GRAPHS = 3  # Over stock vLLM's at the longest draft.
SHORT_BLOCK_STRIDE = 96  # In tokens. Padding costs a drafter a small part of what it costs the target.
SMALL_BATCHES = (1, 2, 4)  # They are never padded to a larger one, since they have kernels of their own.


def capture_every_k(runner: Any) -> ShortBlocks | None:
    """Call it before the runner has its KV cache. vLLM then makes its graph managers, perhaps twice."""
    speculator, config = runner.speculator, runner.vllm_config.speculative_config

    def make_managers(mode: CUDAGraphMode) -> None:
        stock_make_managers(mode)
        _plan(runner)

    def capture() -> None:
        """A head's passes may share one graph. vLLM captures that for each K that it finds in the table."""
        with patched(config, "num_speculative_tokens_per_batch_size", table):
            stock_capture()

    lengths = block_lengths(runner.vllm_config)
    blocks = ShortBlocks(speculator, lengths) if lengths else None
    ks = range(2, config.num_speculative_tokens + 1)[-runner.vllm_config.scheduler_config.max_num_seqs :]
    table = [(batch, batch, k) for batch, k in enumerate(ks, 1)]
    stock_make_managers = patch(speculator, "init_cudagraph_manager", make_managers)
    stock_capture = patch(speculator, "capture", capture)
    return blocks


def v2_graphs(manager: Any) -> Graphs:
    graphs = [graph for each in manager._capture_descs.values() for graph in each]
    return _as_data((graph.cg_mode, graph.uniform_token_count, graph.num_tokens) for graph in graphs)


def v1_graphs(dispatcher: Any) -> Graphs:
    return _as_data(
        (mode, dispatcher.uniform_decode_query_len if graph.uniform else None, graph.num_tokens)
        for mode, graphs in dispatcher.get_capture_descs()
        for graph in graphs
    )


def _as_data(graphs: Iterable[tuple[CUDAGraphMode, int | None, int]]) -> Graphs:
    """From each graph's mode, tokens for each request if those must be equal, and tokens in all."""
    sizes = defaultdict(set)
    for mode, length, tokens in graphs:
        sizes[mode, length if mode == FULL else None].add(tokens)
    equal = {length - 1: tuple(sorted(each)) for (_, length), each in sizes.items() if length}
    return Graphs(equal, tuple(sorted(sizes[FULL, None])), tuple(sorted(sizes[PIECEWISE, None])))


def _plan(runner: Any) -> None:
    target = runner.cudagraph_manager
    if not (target.cudagraph_mode.separate_routine() and target.cudagraph_mode.decode_mode() == FULL):
        return
    drafters = {
        name: each for name, each in vars(runner.speculator).items() if isinstance(each, CudaGraphManager)
    }
    managers = [target, *drafters.values()]
    short = [manager for name, manager in drafters.items() if name.startswith(SHORT_MANAGER)]
    budget = MOST_GRAPHS * sum(_count(manager) for manager in managers if manager not in short)
    sizes, longest = target.compilation_config.cudagraph_capture_sizes, target.decode_query_len
    for block in (manager for manager in short if FULL in manager._capture_descs):
        length = block.decode_query_len
        _set_full_graphs(block, {length: _batches(sizes, length, block.max_num_reqs, SHORT_BLOCK_STRIDE)})
    if (passes := drafters.get("decode_cudagraph_manager")) and FULL in passes._capture_descs:
        _set_full_graphs(passes, {1: _few_batches(passes)})
        later_ks = (
            target.decode_query_len - 3
        )  # They are counted once, and may be captured for each K above 1.
        budget -= later_ks * _count(passes)

    # A head's first pass uses the target's attention metadata, so it needs graphs of the very same shapes.
    verifying = [
        drafters[name] for name in ("prefill_cudagraph_manager", "cudagraph_manager") if name in drafters
    ]
    verifying += [] if target.varlen_decode else [target]
    for stride in range(1, max(sizes) + 1):
        # Most steps have the longest draft or none, so those two keep all of vLLM's sizes.
        batches = {
            length: _batches(sizes, length, target.max_num_reqs, stride if 1 < length < longest else 1)
            for length in range(1, longest + 1)
        }
        for manager in verifying:
            _set_full_graphs(manager, batches)
        if sum(map(_count, managers)) <= budget:
            return


def _count(manager: Any) -> int:
    return sum(map(len, manager._capture_descs.values()))


def _few_batches(manager: Any) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on. In a head's later passes, a padded row costs little."""
    largest = min(manager.max_num_reqs, max(manager.compilation_config.cudagraph_capture_sizes))
    return sorted(
        {min(size << shift, largest) for size in (1, 3) for shift in range(largest.bit_length() + 1)}
    )


def _batches(sizes: Sequence[int], length: int, max_batch: int, stride: int) -> list[int]:
    """Of the batch sizes that vLLM would capture for rows of this length, one in each `stride` of tokens."""
    largest = min(max_batch, max(sizes) // length)
    stock = sorted({min(-(-size // length), largest) for size in sizes})
    thinned = {(batch * length - 1) // stride: batch for batch in stock}
    return sorted(batch for batch in {*SMALL_BATCHES, *thinned.values()} if 0 < batch <= largest)


def _set_full_graphs(manager: Any, batches: dict[int, list[int]]) -> None:
    """Replace a manager's full graphs, and offer each batch the smallest one of its own length."""
    graphs = []
    for candidates in manager._candidates.values():
        candidates[:] = [graph for graph in candidates if graph.cg_mode != FULL]
    for loras in manager.lora_capture_cases:
        for length, sizes in batches.items():
            for smaller, batch in zip([0, *sizes], sizes, strict=False):
                graphs.append(BatchExecutionDescriptor(FULL, batch * length, batch, length, None, loras))
                for served in range(smaller + 1, batch + 1):
                    manager._candidates.setdefault((served * length, loras), []).insert(0, graphs[-1])
    # The largest comes first, so that the others fit in its memory.
    manager._capture_descs[FULL] = sorted(graphs, key=lambda graph: graph.num_tokens, reverse=True)
