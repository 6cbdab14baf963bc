"""vLLM's own capture and dispatch of graphs, for the target and its drafter. The graphs hold no kernels."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import cudagraph_utils as head_graphs
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import TargetDependentARSpeculator

from serve.engine.workers.graphs import capture_every_k, v1_graphs, v2_graphs

FULL, PIECEWISE, NONE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE


def nothing(*_, **__):
    return nothing


def no_context(*_, **__):
    return contextlib.nullcontext()


@contextlib.contextmanager
def without_a_gpu():
    stubs = dict.fromkeys(("get_pp_group", "current_platform", "get_offloader"), mock.Mock())
    stubs |= {"graph_capture": no_context, "capture_pool": no_context, "current_stream": nothing}
    with (
        mock.patch.multiple(cudagraph_utils, **stubs, is_global_first_rank=bool),
        mock.patch.multiple("torch.cuda", CUDAGraph=object, graph=no_context),
        mock.patch.object(head_graphs, "prepare_inputs_to_capture", return_value=(None, None)),
    ):
        yield


class Speculator:
    """As much of vLLM's speculators as makes and captures their graphs."""

    device = "cpu"
    attn_cg_support = SimpleNamespace(min_cg_support=AttentionCGSupport.ALWAYS)

    def __init__(self, config):
        self.vllm_config, self._drafting = config, config.speculative_config
        self.num_speculative_steps = config.num_speculative_tokens
        self.num_query_per_req = config.num_speculative_tokens + (
            not (self._drafting and self._drafting.use_dspark())
        )
        self.max_num_reqs, self.query_cudagraph_manager = config.scheduler_config.max_num_seqs, None
        self.sample_col = torch.arange(self.num_speculative_steps)
        self.draft_tokens = self.draft_token_confidence_probs = torch.zeros(1, self.num_speculative_steps)

    def init_cudagraph_manager(self, mode):
        if self._drafting and self._drafting.parallel_drafting:
            DFlashSpeculator.init_cudagraph_manager(self, mode)
        elif self._drafting and self._drafting.use_eagle():
            TargetDependentARSpeculator.init_cudagraph_manager(self, mode)

    def capture(self):
        if manager := self.query_cudagraph_manager or getattr(self, "prefill_cudagraph_manager", None):
            cudagraph_utils.CudaGraphManager.capture(manager, nothing)
        if hasattr(self, "decode_cudagraph_manager") and self.num_speculative_steps > 1:
            # As with the backends that capture the most: those whose passes share one graph.
            by_k = self._drafting.uses_dynamic_speculative_decoding()
            self.decode_cudagraph_manager.capture(nothing, *[None] * 5, specialize_spec_tokens=by_k)


class V2Graphs:
    def __init__(self, config, is_ours):
        drafting, mode = config.speculative_config, config.compilation_config.cudagraph_mode
        is_varlen = bool(drafting and drafting.enable_adaptive_verification)
        with without_a_gpu():
            length = config.uniform_decode_query_len
            self.target = cudagraph_utils.ModelCudaGraphManager(
                config, "cpu", mode, length, varlen_decode=is_varlen
            )
            self._speculator = speculator = Speculator(config)
            self._blocks = None
            if is_ours:
                self._blocks = capture_every_k(
                    SimpleNamespace(vllm_config=config, cudagraph_manager=self.target, speculator=speculator)
                )
            speculator.init_cudagraph_manager(mode)
            cudagraph_utils.CudaGraphManager.capture(self.target, nothing)
            speculator.capture()
        self._passes, self._reading = (
            getattr(speculator, f"{name}_cudagraph_manager", None) for name in ("decode", "prefill")
        )
        self._block_by_k = [self._block_at(k) for k in range(config.num_speculative_tokens + 1)]
        drafters = (
            each for each in vars(speculator).values() if isinstance(each, cudagraph_utils.CudaGraphManager)
        )
        managers = [self.target, *drafters]
        self.count = sum(len(each.graphs) + len(each._capture_descs.get(PIECEWISE, ())) for each in managers)
        self.as_data = v2_graphs(self.target)

    def dispatch(self, requests, tokens, uniform, longest):
        """The target's mode and padded tokens. `longest` is None if the batch has a prefill."""
        graph = self.target.dispatch(requests, tokens, uniform, 0, longest)
        return graph.cg_mode, graph.num_tokens

    def drafter_is_graphed(self, requests, padded_tokens, uniform, k):
        """Whether all that the drafter does after a step in a full graph is in full graphs too."""
        if graph := self._block_graph(requests, k):
            return not k or graph.cg_mode == FULL
        if not self._reading:
            return not k  # A draft model has none.
        if self._reading.dispatch(requests, padded_tokens, uniform, 0).cg_mode != FULL:
            return False
        passes = self._passes.dispatch(requests, requests, 1, 0)
        return k < 2 or self._passes.specialize_spec_tokens(passes, k).cg_mode == FULL

    def drafter_rows(self, requests, k):
        """With padding."""
        if graph := self._block_graph(requests, k):
            return graph.num_reqs or requests
        return self._passes.dispatch(requests, requests, 1, 0).num_tokens if self._passes else requests

    def block(self, k):
        """How many tokens a block drafter drafts at this K."""
        return self._block_by_k[k][0]

    def _block_at(self, k):
        with self._blocks.drafting(k) if self._blocks else no_context():
            return self._speculator.num_speculative_steps, self._speculator.query_cudagraph_manager

    def _block_graph(self, requests, k):
        manager = self._block_by_k[k][1]
        return manager and manager.dispatch(
            requests, requests * manager.decode_query_len, manager.decode_query_len, 0
        )


class V1Graphs:
    """For P-EAGLE. Its one pass runs in piecewise graphs, whose host time is in the published times."""

    def __init__(self, config):
        self._length = config.uniform_decode_query_len
        config._maybe_override_dynamic_sd_cudagraph_mode()
        mode = config.compilation_config.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS, None, self._length
        )
        self._dispatcher = CudagraphDispatcher(config)
        self._dispatcher.initialize_cudagraph_keys(mode, self._length)
        self.count = sum(len(graphs) for _, graphs in self._dispatcher.get_capture_descs())
        self.as_data = v1_graphs(self._dispatcher)

    def dispatch(self, requests, tokens, uniform, longest):
        mode, graph = self._dispatcher.dispatch(tokens, uniform == self._length)
        return mode, graph.num_tokens

    def drafter_is_graphed(self, *_):
        return True

    def drafter_rows(self, requests, k):
        return requests

    def block(self, k):
        return self._length - 1
