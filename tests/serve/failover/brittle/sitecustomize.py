"""On an engine's PYTHONPATH, this plants a bug in its worker. One prompt brings it out."""

import gc
from importlib.machinery import SourceFileLoader

gc.set_threshold(100_000)  # As in `quick_start`, whose place this file takes.
_load = SourceFileLoader.exec_module


def _load_with_bug(loader, module):
    _load(loader, module)
    if module.__name__ == "serve.engine.cpu.worker":
        execute = module.CpuWorker.execute_model

        def execute_or_fail(worker, step):
            if any(request.prompt_token_ids == [13, 13, 13] for request in step.scheduled_new_reqs):
                raise RuntimeError("the planted bug")
            return execute(worker, step)

        module.CpuWorker.execute_model = execute_or_fail


SourceFileLoader.exec_module = _load_with_bug
