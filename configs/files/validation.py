"""A file's content against its schema, with each mistake explained at its line."""

from typing import TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from configs.errors import UserError
from configs.files.section import Section, suggestion
from configs.files.yaml_file import Key, YamlFile

S = TypeVar("S", bound=Section)


def validated(schema: type[S], source: YamlFile) -> S:
    """The file's content, or every mistake in it with its line."""
    try:
        return schema.model_validate(source.data, context={"folder": source.path.parent})
    except ValidationError as invalid:
        errors = [error for error in invalid.errors() if error["type"] != "default_factory_not_called"]
        raise UserError(
            *(f"{source.where(error['loc'])}: {_explain(schema, error)}" for error in errors)
        ) from None


def _explain(schema: type[Section], error: ErrorDetails) -> str:
    key = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            section = _section_at(schema, key[:-1])
            known = [*section.model_fields, *(["extends"] if section.extendable else [])]
            return f"unknown key; {suggestion(str(key[-1]).lower(), known)}"
        case "missing":
            return "this key is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"expected `key: value` lines, found {error['input']!r:.60}"
    return f"{error['msg'][0].lower()}{error['msg'][1:]}; found {error['input']!r:.60}"


def _section_at(schema: type[Section], key: Key) -> type[Section]:
    for part in key:
        if isinstance(part, str):  # A nested section is declared as `list[X]` or `X | None`.
            schema = get_args(schema.model_fields[part].annotation)[0]
    return schema
