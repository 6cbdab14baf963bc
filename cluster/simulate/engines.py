"""From a fleet file's model to an estimated engine, and to the other ways in which it could be served."""

from collections.abc import Iterator
from dataclasses import replace

from autoscale.simulation.engine import Lengths
from autoscale.simulation.estimated import DEVICES, EstimatedDrafter, EstimatedEngine, Size
from cluster.simulate.sizes import RANKS, checkpoint_sizes, known_context
from configs.checks.setup import nested
from configs.errors import UserError
from configs.load.catalogue import recipe_names
from configs.load.loading import load_fleet
from configs.models.checkpoints import Checkpoint, checkpoints_of
from configs.models.memory import GIB, cpu_kv_bytes, parse_size
from configs.models.resolution import resolved
from configs.schema.fleet import Model, Speculation
from configs.schema.methods import METHODS, WHOLE_MODEL
from configs.schema.pool import pool_model

DEFAULT_DEVICE = "MI355X"
MEMORY_SHARE = 0.92  # vLLM's default.
BLOCK_TOKENS = 16  # Likewise.

# Assumptions, where nothing is published: chances of acceptance, and a head's size beside its target's.
ACCEPTANCE, LOOKUP_ACCEPTANCE = 0.75, 0.3
HEAD_SHARE, BLOCK_HEAD_SHARE = 0.04, 0.1


def device_name(model: Model) -> str:
    return model.accelerator if model.accelerator in DEVICES else DEFAULT_DEVICE


def estimated(model: Model, lengths: Lengths) -> EstimatedEngine:
    model = resolved(model)
    target, drafter = _size(model, 0, lengths), _drafter(model, lengths)
    request_bytes = (lengths.prompt + lengths.answer) * _token_bytes(model, lengths)
    max_batch = min(batch_limit(model), _cache_bytes(model, lengths) // max(request_bytes, 1))
    device = DEVICES[device_name(model)]
    return EstimatedEngine(device, model.tensor_parallel, target, drafter, lengths, max_batch)


def memory_problems(model: Model, lengths: Lengths, context_tokens: int) -> Iterator[str]:
    """vLLM does not start unless its KV cache holds one request of `context_tokens`."""
    if model.gpus > model.tensor_parallel:
        raise UserError(f"{model.name}: pipeline and data parallelism cannot be estimated; use --calibrate")
    model, ranks = resolved(model), model.tensor_parallel
    if ranks not in (allowed := _ranks(model, lengths)):
        yield f"it cannot be split {ranks} ways; use a tensor_parallel among {', '.join(map(str, allowed))}"
        return
    engine, cache_bytes = estimated(model, lengths), _cache_bytes(model, lengths)
    room = f"{ranks} x {device_name(model)}, where {cache_bytes / GIB:.1f} GiB each is left for the KV cache"
    fix = "raise tensor_parallel or the cache's size"
    if engine.max_batch < 1:
        tokens = lengths.prompt + lengths.answer
        yield f"the weights and a request of {tokens:,} tokens do not fit in {room}; {fix}"
    elif context_tokens * _token_bytes(model, lengths, is_long=True) > cache_bytes:
        yield (
            f"vLLM starts only with room for its longest request, and {context_tokens:,} tokens "
            f"do not fit in {room}; lower max_model_len, or {fix}"
        )
    if engine.drafter and engine.drafter.separate and not model.on_cpu:
        pool = pool_model(model) or model
        if (
            engine.drafter.size.weight_bytes
            > MEMORY_SHARE * engine.device.memory_bytes * pool.tensor_parallel
        ):
            yield "the drafter does not fit a replica of its pool; raise the pool's tensor_parallel"


def layouts_of(model: Model, lengths: Lengths) -> Iterator[Model]:
    """No drafter, the model's own and its recipes', in each placement and at each TP that they allow."""
    for speculation in (None, *_speculations(resolved(model))):
        drafted = model.model_copy(update={"speculation": speculation})
        for ranks in sorted({*RANKS} & {*_ranks(drafted, lengths)}):
            yield drafted.model_copy(update={"tensor_parallel": ranks})


def batch_limit(model: Model) -> int:
    return parse_size(model.engine.get("max_num_seqs")) or DEVICES[device_name(model)].max_batch


def _speculations(model: Model) -> Iterator[Speculation]:
    recipes = [load_fleet(name).fleet.models[0] for name in recipe_names() if _may_serve(name, model)]
    found = [each.speculation for each in (*recipes, model) if each.model == model.model and each.speculation]
    for speculation in {(each.method, each.drafter): each for each in found}.values():
        yield speculation.model_copy(update={"placement": "colocated", "pool": None})
        if not METHODS[speculation.method].stays_colocated:
            yield speculation.model_copy(update={"placement": "separate"})


def _may_serve(recipe: str, model: Model) -> bool:
    """Decides by name, to avoid loading every recipe. The recipes for both GPUs have the same drafters."""
    return not recipe.endswith("mi300x") and recipe.partition("-")[0] in model.model.lower()


def _on_devices(model: Model) -> list[Checkpoint]:
    """The target, and a whole model that drafts beside it."""
    speculation = model.speculation
    is_beside = speculation and speculation.method == WHOLE_MODEL and not speculation.is_separate
    return checkpoints_of(model)[: 2 if is_beside else 1]


def _ranks(model: Model, lengths: Lengths) -> list[int]:
    return sorted(
        set.intersection(*({*checkpoint_sizes(each, lengths.context).ranks} for each in _on_devices(model)))
    )


def _size(model: Model, index: int, lengths: Lengths) -> Size:
    """The size of the target (index 0) or the drafter (1), in the dtypes that it runs in."""
    size = checkpoint_sizes(checkpoints_of(model)[index], lengths.context).size
    weight_bytes = size.weight_bytes * _width(model)
    return replace(size, weight_bytes=weight_bytes, kv_bytes=size.kv_bytes * _kv_width(model))


def _width(model: Model) -> float:
    """The width of the model's dtype, relative to 16 bits."""
    return 2 if model.engine.get("dtype") in ("float32", "float") else 1


def _kv_width(model: Model) -> float:
    kind = str(model.engine.get("kv_cache_dtype") or "auto")
    return _width(model) if kind == "auto" else 1 if "16" in kind else 0.5


def _token_bytes(model: Model, lengths: Lengths, is_long: bool = False) -> float:
    """The KV cache bytes that one token takes on each rank."""
    return _kv_width(model) * sum(
        (facts.long_kv_bytes if is_long else facts.size.kv_bytes)
        / min(model.tensor_parallel, facts.size.kv_shards)
        for facts in (checkpoint_sizes(each, lengths.context) for each in _on_devices(model))
    )


def _cache_bytes(model: Model, lengths: Lengths) -> float:
    """The KV cache's size on each rank. 0 if the weights leave no room for the size that the file sets."""
    engine = nested(model.engine)
    asked: float | None = parse_size(engine.get("kv_cache_memory_bytes"))
    if blocks := engine.count("num_gpu_blocks_override"):
        asked = blocks * (engine.count("block_size") or BLOCK_TOKENS) * _token_bytes(model, lengths)
    if model.on_cpu:
        return cpu_kv_bytes(model)
    drafter = _drafter(model, lengths)
    sizes = [_size(model, 0, lengths), *([drafter.size] if drafter and not drafter.separate else [])]
    share = engine.get("gpu_memory_utilization", "device_memory_utilization")
    share = 1 if asked else share if isinstance(share, int | float) and 0 < share <= 1 else MEMORY_SHARE
    weight_bytes = sum(size.weight_bytes for size in sizes) / model.tensor_parallel
    room = share * DEVICES[device_name(model)].memory_bytes - weight_bytes
    return (asked or room) if room >= (asked or 0) else 0


def _drafter(model: Model, lengths: Lengths) -> EstimatedDrafter | None:
    if not (speculation := model.speculation):
        return None
    method, checkpoints = METHODS[speculation.method], checkpoints_of(model)
    target = checkpoint_sizes(checkpoints[0], lengths.context)
    acceptance = target.acceptance.get(speculation.method, ACCEPTANCE)
    size: Size
    if method.reads_hidden_states:
        size = _size(model, 0, lengths).times(BLOCK_HEAD_SHARE if method.drafts_block else HEAD_SHARE)
    elif method.needs_drafter:
        size = _size(model, 1, lengths)
    else:
        size, acceptance = target.size.times(0), LOOKUP_ACCEPTANCE
    choices = tuple(range(speculation.max_k + 1)) if speculation.k == "adaptive" else (speculation.k,)
    reach = parse_size(speculation.engine.get("max_model_len")) or known_context(checkpoints[-1])
    if speculation.drafter and 0 < reach < lengths.prompt + lengths.answer:
        choices = (0,)  # Drafting pauses beyond the drafter's context.
    return EstimatedDrafter(size, method.drafts_block, acceptance, choices, speculation.is_separate)
