"""The last step of the image's build: import all that a replica and a gateway will."""

import importlib

from cluster.common.host import require_pinned_vllm

MODULES = (
    "serve.applications",
    "serve.engine.api.server",
    "serve.engine.pool.engine",
    "serve.engine.scheduling.scheduler",
    "serve.engine.workers.worker",
)

if __name__ == "__main__":
    require_pinned_vllm()
    for module in MODULES:
        importlib.import_module(module)
