"""A K that an operator has pinned lasts until a deploy changes that model's `k` in the fleet file."""

from collections.abc import Collection, Sequence

from configs.schema.fleet import K, Model
from serve.state import live_state


def lasting(models: Sequence[Model], added: Collection[str] = ()) -> dict[str, K]:
    """The pins that outlast a deploy of these models, by name. `added` names those that do not run now."""
    earlier, found = live_state.file_ks.read() or {}, {}
    for model in models:
        name, speculation = model.name, model.speculation
        if not speculation or name in added or earlier.get(name) != speculation.k:
            continue
        pin = live_state.operators_k(name).read()
        if pin is not None and (pin == "adaptive" or pin <= speculation.max_k):
            found[name] = pin
    return found


def follow(models: Sequence[Model], added: Collection[str] = ()) -> list[str]:
    """Record that these models are deployed. Drops the pins that do not last, and returns their models."""
    names = {*(live_state.file_ks.read() or ()), *(model.name for model in models)}
    outdated = sorted(names - lasting(models, added).keys())
    dropped = [name for name in outdated if live_state.operators_k(name).read() is not None]
    for name in dropped:
        live_state.operators_k(name).erase()
    live_state.file_ks.write({model.name: model.speculation.k for model in models if model.speculation})
    return dropped
