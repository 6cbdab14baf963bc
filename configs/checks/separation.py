"""Whether a drafter can run in a pool, and whether that pool can be built."""

from collections.abc import Iterator
from dataclasses import replace

from configs.checks import capacity, options, parallelism, runtime, server_options
from configs.checks.setup import DRAFTER, DRAFTER_ENGINE, SPECULATION, Finding, Setup
from configs.schema.pool import pool_model

PLACEMENT, POOL = (*SPECULATION, "placement"), (*SPECULATION, "pool")
_COLOCATED = "use `placement: colocated`"


def target(setup: Setup) -> Iterator[Finding]:
    if not setup.is_separate:
        return
    speculation, engine = setup.model.speculation, setup.engine
    if speculation and setup.method and setup.method.stays_colocated:
        yield Finding(
            PLACEMENT, f"'separate' is not supported: {setup.method.stays_colocated}; use `colocated`"
        )
        return
    synchronous = "a separate drafter needs synchronous scheduling"
    if engine.get("async_scheduling") or engine.get("no_async_scheduling") is False:
        yield Finding(("engine", "async_scheduling"), f"{synchronous}; remove this, or {_COLOCATED}")
    elif engine.get("async_scheduling") is None:
        cost = "which a CPU has anyway" if setup.model.on_cpu else "so the target's GPUs pause between steps"
        yield Finding(PLACEMENT, f"{synchronous}, {cost}; `async_scheduling: false` accepts that", "warnings")
    if setup.model.degree("pipeline_parallel_size") > 1:
        yield Finding(
            ("engine", "pipeline_parallel_size"), f"{synchronous}, which would idle a pipeline; {_COLOCATED}"
        )
    if setup.drafter and setup.drafter.has_linear_attention:
        yield Finding(DRAFTER, f"a pool cannot take back tokens that linear attention has read; {_COLOCATED}")
    for key in ("parallel_drafting", "use_heterogeneous_vocab", "draft_tensor_parallel_size"):
        if setup.drafter_engine.get(key):
            yield Finding((*DRAFTER_ENGINE, key), f"a pool does not take this; remove it, or {_COLOCATED}")


def pool(setup: Setup) -> Iterator[Finding]:
    """Runs a model's checks on its pool."""
    model = pool_model(setup.model)
    if model is None or setup.method is None or setup.method.stays_colocated:
        return
    alone = Setup(model.model_copy(update={"speculation": None}), setup.drafter, name="drafter")
    findings = [
        *options.names(alone),
        *server_options.options(alone),
        *server_options.variables(alone),
        *options.values(alone),
    ]
    findings += [*parallelism.heads(alone), *runtime.backends(alone), *capacity.memory(alone)]
    for degree in ("pipeline_parallel_size", "data_parallel_size"):
        if model.degree(degree) > 1:
            findings.append(
                Finding(("engine", degree), "a pool grows by `tensor_parallel` and `replicas` only")
            )
    if model.env.get(runtime.RUNNER_VARIABLE, "0") != "0":
        findings.append(
            Finding(("env", runtime.RUNNER_VARIABLE), "a pool runs on V1, whatever its targets do")
        )
    if setup.method.reads_hidden_states and model.engine.get("dtype") != setup.model.engine.get("dtype"):
        findings.append(Finding(("engine", "dtype"), "a head must have its target's dtype; remove this"))
    for finding in findings:
        yield replace(finding, key=DRAFTER if finding.key == ("model",) else (*POOL, *finding.key))
