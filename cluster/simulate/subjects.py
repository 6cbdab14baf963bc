"""The models that a command is about, and the policy of each."""

from collections.abc import Mapping, Sequence

from configs.errors import UserError
from configs.files.section import suggestion
from configs.load.loading import load_fleet
from configs.schema.fleet import Model
from configs.schema.policy import Policy, resolve_policy

DEFAULT_POLICY = "latency"


def chosen_models(source: str, name: str | None) -> list[Model]:
    models = load_fleet(source).fleet.models
    if chosen := [model for model in models if name in (None, model.name)]:
        return chosen
    raise UserError(
        f"{source} has no model {name!r}; {suggestion(str(name), [each.name for each in models])}"
    )


def only(models: Sequence[Model], purpose: str) -> Model:
    if len(models) > 1:
        raise UserError(
            f"{purpose} is for one model; choose with --model among {', '.join(m.name for m in models)}"
        )
    return models[0]


def policies_for(
    models: Sequence[Model], words: Sequence[str], changes: Mapping[str, float | None]
) -> list[Policy]:
    """Each word is a policy, or `MODEL=POLICY`. Those of `changes` that are given hold for every policy."""
    names = [model.name for model in models]
    given: dict[str | None, str] = {}
    for word in words:
        name, _, rest = word.partition("=")
        owner = name if rest and name in names else None
        if owner in given:
            raise UserError(
                f"--policy is given twice for {owner or 'all models'}; the models are {', '.join(names)}"
            )
        given[owner] = rest if owner else word
    changed = {key: value for key, value in changes.items() if value is not None}
    policies = [
        resolve_policy(word)
        if (word := given.get(model.name, given.get(None, "")))
        else model.autoscale or resolve_policy(DEFAULT_POLICY)
        for model in models
    ]
    most = changed.get("max_replicas")
    for policy in policies:
        least = max([policy.min_replicas, *(window.min_replicas for window in policy.schedule)])
        if most and most < least:
            raise UserError(f"--max-replicas is {most}, below the policy's minimum of {least}")
    return [each.model_copy(update=changed) for each in policies]
