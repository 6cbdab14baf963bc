"""From a fleet file's model to an estimated engine, and to the other ways in which it could be served."""

from collections.abc import Iterator

from autoscale.simulation.engine import Lengths
from autoscale.simulation.estimated import DEVICES, Drafter, EstimatedEngine, Size
from autoscale.simulation.planner import Candidate
from cluster.scaling.sizes import facts_of
from configs.checkpoints import checkpoints_of
from configs.errors import UserError
from configs.fleet import Model, Speculation
from configs.loading import load_fleet, recipe_names
from configs.memory import cpu_kv_bytes, parse_size
from configs.methods import METHODS, WHOLE_MODEL
from configs.resolution import resolved

DEFAULT_DEVICE = "MI355X"
MEMORY_SHARE = 0.92  # vLLM's default.

# Assumptions, where nothing is published: chances of acceptance, and a head's size beside its target's.
ACCEPTANCE, LOOKUP_ACCEPTANCE = 0.75, 0.3
HEAD_SHARE, BLOCK_HEAD_SHARE = 0.04, 0.1


def device_name(model: Model) -> str:
    return model.accelerator if model.accelerator in DEVICES else DEFAULT_DEVICE


def estimated(model: Model, lengths: Lengths) -> EstimatedEngine:
    if model.gpus > model.tensor_parallel:
        raise UserError(f"{model.name}: pipeline and data parallelism cannot be estimated; use --calibrate")
    engine = _engine(resolved(model), lengths)
    if engine.max_batch < 1:
        raise UserError(
            f"{model.name}: the weights and a request of {lengths.prompt + lengths.answer:,} tokens "
            f"do not fit in {model.tensor_parallel} x {device_name(model)}; raise tensor_parallel"
        )
    return engine


def candidates(model: Model, lengths: Lengths) -> Iterator[Candidate]:
    """No drafter, the model's own and its recipes', in each placement and at each TP that fits."""
    for speculation in (None, *_speculations(resolved(model))):
        method, drafter = (speculation.method, speculation.drafter) if speculation else (None, None)
        drafted = model.model_copy(update={"speculation": speculation})
        whole = checkpoints_of(drafted)[: 2 if method == WHOLE_MODEL else 1]
        for ranks in sorted(
            set.intersection(*(set(facts_of(each, lengths.context).ranks) for each in whole))
        ):
            engine = _engine(drafted.model_copy(update={"tensor_parallel": ranks}), lengths)
            if engine.max_batch >= 1:
                yield Candidate(method, drafter, engine)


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
    """By name, which spares loading every recipe. Both GPUs' recipes have the same drafters."""
    return not recipe.endswith("mi300x") and recipe.partition("-")[0] in model.model.lower()


def _engine(model: Model, lengths: Lengths) -> EstimatedEngine:
    target, drafter = facts_of(checkpoints_of(model)[0], lengths.context).size, _drafter(model, lengths)
    sizes = [target, *([drafter.size] if drafter and not drafter.separate else [])]
    ranks = model.tensor_parallel
    request_bytes = (lengths.prompt + lengths.answer) * sum(
        s.kv_bytes / min(ranks, s.kv_shards) for s in sizes
    )
    cache_bytes = _cache_bytes(model, sum(size.weight_bytes for size in sizes) / ranks)
    max_batch = min(batch_limit(model), cache_bytes // max(request_bytes, 1))
    return EstimatedEngine(DEVICES[device_name(model)], ranks, target, drafter, lengths, max_batch)


def _cache_bytes(model: Model, weight_bytes: float) -> float:
    if model.on_cpu:
        return cpu_kv_bytes(model)
    share = model.engine.get("gpu_memory_utilization")
    share = share if isinstance(share, int | float) and 0 < share <= 1 else MEMORY_SHARE
    room = share * DEVICES[device_name(model)].memory_bytes - weight_bytes
    return min(room, parse_size(model.engine.get("kv_cache_memory_bytes")) or room)


def _drafter(model: Model, lengths: Lengths) -> Drafter | None:
    if not (speculation := model.speculation):
        return None
    method, checkpoints = METHODS[speculation.method], checkpoints_of(model)
    target = facts_of(checkpoints[0], lengths.context)
    acceptance = target.acceptance.get(speculation.method, ACCEPTANCE)
    size: Size
    if method.reads_hidden_states:
        size = target.size.times(BLOCK_HEAD_SHARE if method.drafts_block else HEAD_SHARE)
    elif method.needs_drafter:
        size = facts_of(checkpoints[1], lengths.context).size
    else:
        size, acceptance = target.size.times(0), LOOKUP_ACCEPTANCE
    choices = tuple(range(speculation.max_k + 1)) if speculation.k == "adaptive" else (speculation.k,)
    return Drafter(size, method.drafts_block, acceptance, choices, speculation.is_separate)
