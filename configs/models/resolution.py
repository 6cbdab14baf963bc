"""Filling in what a fleet file leaves to its checkpoints: the method, and the longest draft."""

from configs.errors import UserError
from configs.models.checkpoints import HUB_TIMEOUT_S, checkpoints_of
from configs.models.drafters import longest_draft, method_of, own_method, unsupported, why_not_in
from configs.models.hub_client import HubUnreachable
from configs.models.model_config import ModelConfig
from configs.schema.fleet import K_LIMIT, Model, Speculation
from configs.schema.methods import METHODS, NATIVE


def resolved(model: Model, timeout_s: float = HUB_TIMEOUT_S) -> Model:
    """The model with its method and `max_k` settled. If it names its method, it resolves offline too."""
    speculation = model.speculation
    if speculation is None:
        return model
    if speculation.names_method and ("max_k" in speculation.model_fields_set or not _bounds_k(speculation)):
        return model
    try:
        source = checkpoints_of(model)[-1].model_config(timeout_s)
    except HubUnreachable as error:
        if speculation.names_method:
            return model
        raise HubUnreachable(f"{error}; give {model.name} a `method`, which cannot be read from it") from None
    return model.model_copy(update={"speculation": settled(speculation, source)})


def settled(speculation: Speculation, source: ModelConfig) -> Speculation:
    """`source` is the checkpoint that holds the drafting layers: the drafter, or else the target."""
    method = speculation.method if speculation.names_method else _method_told_by(source, speculation)
    max_k = speculation.max_k
    if "max_k" not in speculation.model_fields_set:
        pinned = 0 if speculation.k == "adaptive" else speculation.k
        if longest := longest_draft(method, source):  # A block costs the same, however much of it is used.
            max_k = max(min(longest, K_LIMIT), pinned)
        elif method == NATIVE and 0 < source.mtp_layers < max_k:
            max_k -= max_k % source.mtp_layers  # vLLM runs the layers in whole rounds.
            max_k += source.mtp_layers if max_k < pinned else 0
    return speculation.model_copy(update={"method": method, "max_k": min(max_k, K_LIMIT)})


def _bounds_k(speculation: Speculation) -> bool:
    method = METHODS[speculation.method]
    return method.anchor_drafts is not None or speculation.in_target


def _method_told_by(source: ModelConfig, speculation: Speculation) -> str:
    if speculation.drafter is None:
        if reason := why_not_in(source, method := own_method(source)):
            raise UserError(reason)
        return method
    method = method_of(source)
    if method not in METHODS:
        raise UserError(unsupported(source, method))
    return method
