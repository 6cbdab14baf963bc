"""The `worker_cls` for CPUs. Importing it replaces parts of torch, so GPU hosts must not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer, restore_layer_on_meta
from vllm.v1.worker.cpu_worker import CPUWorker

from serve.engine.capabilities import is_pool_engine
from serve.engine.cpu import drafter, graphs, layers, matmul
from serve.engine.cpu.spinning import Spinning
from serve.engine.workers.worker import FleetWorker


class CpuWorker(FleetWorker, CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self._spinning, self._is_drafter_tuned = Spinning(), False
        if self.lora_config:
            layers.patch_adapters()
        if not self.model_config.enforce_eager:  # The compiler cannot trace what follows.
            super().load_model(*args, **kwargs)
            return
        # This is an optimisation and not a fix, so `bench`'s rival, on vLLM's scheduler, does not get it.
        is_ours = self.scheduler_config.scheduler_cls is not None or is_pool_engine(self.vllm_config)
        if is_ours and self.speculative_config and self.speculative_config.uses_draft_model():
            self._is_drafter_tuned = True
            drafter.tune_on_loading(self._proposer, self.parallel_config.world_size)
        with matmul.patched_16_bit_matmul():
            super().load_model(*args, **kwargs)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        """The models are loaded by now, and have not yet run with a KV cache."""
        if self.speculative_config:
            layers.patch_linear_attention()
            if self.speculative_config.parallel_drafting:
                layers.patch_context_keys(self._proposer.model)
        super().initialize_from_config(*args, **kwargs)

    @contextmanager
    def reloading(self, model: Any) -> Iterator[None]:
        """A CPU repacks each layer's weights as it loads them, and may drop the originals."""
        packed = [layer for layer in model.modules() if hasattr(layer, "cpu_linear")]
        for layer in (layer for layer in packed if not layer.weight.numel()):
            restore_layer_on_meta(layer, info := get_layerwise_info(layer))
            materialize_layer(layer, info)
        try:
            yield
        finally:
            with ExitStack() as packing:
                if self.model_config.enforce_eager:
                    packing.enter_context(matmul.patched_16_bit_matmul())
                if self._is_drafter_tuned:
                    packing.enter_context(drafter.packing_8_bits())
                    graphs.forget_recordings()
                for layer in packed:
                    layer.quant_method.process_weights_after_loading(layer)

    @property
    def _proposer(self) -> Any:
        return self.model_runner.speculator if self.use_v2_model_runner else self.model_runner.drafter

    def execute_model(self, scheduler_output: Any) -> Any:
        if not scheduler_output.num_scheduled_tokens:
            return super().execute_model(scheduler_output)
        with self._spinning.watching_a_step():
            return super().execute_model(scheduler_output)
