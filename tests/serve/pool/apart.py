"""One end of a link, with a real engine and without Ray, for a network namespace to run.

    python -m tests.serve.pool.apart pool|target CHECKPOINTS POOL_HOST

It answers each line of its input with a line of JSON, on file descriptor 1 as it was at the start.
"""

import json
import os
import sys
import time

import msgspec

from configs.schema.fleet import Model
from configs.schema.pool import pool_model
from serve.engine.options import engine_environment, engine_options, pool_environment, pool_options

SECRET = b"the cluster's secret"
ENGINE = {"dtype": "float32", "kv_cache_memory_bytes": 2**24}


def pool(model, host):
    from serve.pool.process import PoolProcess

    os.environ.update(pool_environment(pool_model(model)))
    process = PoolProcess(pool_options(pool_model(model)), host, "pool", SECRET)
    for _ in sys.stdin:
        yield msgspec.to_builtins(process.load)
    process.stop()


def target(model, host):
    """Each line says what to do: link to a port, start a request, and take so many steps."""
    os.environ.update(engine_environment(model))
    from vllm import LLM, SamplingParams

    engine = LLM(**engine_options(model), distributed_executor_backend="uni").llm_engine
    scheduler, tokens = engine.engine_core.engine_core.scheduler, []
    for number, order in enumerate(map(json.loads, sys.stdin)):
        if "port" in order:
            scheduler.planner.drafter.link(host, order["port"], "pool", SECRET.hex())
            while not (link := scheduler.planner.steer(3, False).link).connected and not link.problem:
                time.sleep(0.01)
        if "prompt" in order:
            params = SamplingParams(temperature=0, max_tokens=order["tokens"], ignore_eos=True)
            engine.add_request(str(number), {"prompt_token_ids": order["prompt"]}, params)
        for _ in range(order.get("steps", 0)):
            for output in engine.step() if engine.has_unfinished_requests() else ():
                tokens = list(output.outputs[0].token_ids)
        yield {"tokens": tokens, **msgspec.to_builtins(scheduler.planner.steer(3, False))}


if __name__ == "__main__":
    role, root, host = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    speculation = {"drafter": f"{root}/drafter", "placement": "separate", "pool": {"engine": ENGINE}}
    model = Model(name="m", model=f"{root}/target", accelerator="cpu", engine=ENGINE, speculation=speculation)
    for answer in {"pool": pool, "target": target}[role](model, host):
        print(json.dumps(answer), file=answers)
    os._exit(0)
