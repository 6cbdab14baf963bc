"""On PYTHONPATH beside Triton, this has vLLM run as on a GPU: its V2 runner, scheduled asynchronously."""

import gc
import importlib.abc
import importlib.machinery
import sys
from types import SimpleNamespace

gc.set_threshold(100_000)  # As in `quick_start`, whose place this file takes.


def _admit_triton(run):
    """vLLM's CPU build takes Triton only with a CPU backend. The interpreter needs none, so feign one."""
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))
    run()
    del backends["cpu"]


def _keep_asynchronous(run):
    run()
    platform = sys.modules["vllm.platforms.cpu"].CpuPlatform
    check = platform.check_and_update_config.__func__

    def check_and_update_config(cls, config):
        check(cls, config)
        synchronous = {"specfleet_pool", "specfleet_recorded"} & set(config.additional_config)
        config.scheduler_config.async_scheduling = not synchronous

    platform.check_and_update_config = classmethod(check_and_update_config)


def _truncate_with_torch(run):
    """The interpreter cannot run vLLM's kernel for `top_k` and `top_p`."""
    run()
    sys.modules["vllm.v1.sample.ops.topk_topp_sampler"].HAS_TRITON = False


def _take_any_mask(run):
    """The interpreter leaves some masks as integers, and then refuses them."""
    run()
    builder = sys.modules["triton.runtime.interpreter"].InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def boolean(mask):
        return SimpleNamespace(data=mask.data.astype(bool))

    builder.create_masked_load = lambda self, at, mask, *args: load(self, at, boolean(mask), *args)
    builder.create_masked_store = lambda self, at, new, mask, *args: store(
        self, at, new, boolean(mask), *args
    )


_AROUND_IMPORT = {
    "triton.runtime.interpreter": _take_any_mask,
    "vllm.v1.sample.ops.topk_topp_sampler": _truncate_with_torch,
    "vllm.triton_utils.importing": _admit_triton,
    "vllm.platforms.cpu": _keep_asynchronous,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _AROUND_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: _AROUND_IMPORT[name](lambda: execute(module))
        return spec


sys.meta_path.insert(0, _Finder())
