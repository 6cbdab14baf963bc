"""JSON Schemas for editors. They describe the usual spelling; the loader forgives more."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from configs.load.catalogue import recipe_names
from configs.load.extending import NO_SPECULATION
from configs.schema.fleet import Fleet
from configs.schema.policy import Policy, policy_names

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def fleet_schema() -> Schema:
    schema = _tidied(Fleet.model_json_schema())
    model = schema["$defs"]["Model"]
    needed_by_fleet, needed_by_model = schema.pop("required"), model.pop("required")
    env = model["properties"]["env"]
    env["additionalProperties"] = {"anyOf": [env["additionalProperties"], {"type": "null"}]}
    model["properties"]["speculation"]["anyOf"].append({"enum": [*NO_SPECULATION, False]})
    schema["$defs"]["Policy"]["required"].remove("version")
    for section in (model, schema["$defs"]["PoolSettings"]):
        section["properties"]["autoscale"]["anyOf"].append({"type": "string", "examples": policy_names()})
    for section in (model, schema["$defs"]["Speculation"]):
        for name, field in section["properties"].items():
            if name not in needed_by_model:
                section["properties"][name] = _removable(field)
    for section in (schema, model):
        section["properties"]["extends"] = {
            "description": "A recipe or a fleet file to start from. `null` removes one of its keys.",
            "type": "string",
            "examples": recipe_names(),
        }
    schema["properties"]["drafters"] = {
        "description": "Alternatives for the only model, each with its `speculation`. The first is used.",
        "type": "array",
        "items": {"$ref": "#/$defs/Model"},
    }
    each_model = _unless_extending({"required": needed_by_model})
    whole = _unless_extending({"required": needed_by_fleet, "properties": {"models": {"items": each_model}}})
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema, **whole}


def policy_schema() -> Schema:
    return {"$schema": GenerateJsonSchema.schema_dialect, **_tidied(Policy.model_json_schema())}


def _unless_extending(demands: Schema) -> Schema:
    return {"if": {"required": ["extends"]}, "else": demands}


def _removable(field: Schema) -> Schema:
    notes: Schema = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
    kinds = field.get("anyOf", [field])
    return {**notes, "anyOf": [*(kind for kind in kinds if kind != {"type": "null"}), {"type": "null"}]}


def _tidied(schema: Any) -> Any:
    """Renames `ge` to `minimum` and so on, which pydantic fails to do for a field with a validator."""
    if isinstance(schema, dict):
        return {_BOUNDS.get(key, key): _tidied(value) for key, value in schema.items()}
    return list(map(_tidied, schema)) if isinstance(schema, list) else schema
