"""Has pydantic stop at a list's first bad item, and release the GIL between items.

vLLM's requests hold lists of wide unions. By default every bad item is reported for every member of its
union, so 9 KB of `{}` make a million errors, which take gigabytes.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi.dependencies import utils
from pydantic_core import SchemaValidator, core_schema

from serve.engine.patches.install import patch
from serve.protocol.asgi import current_request
from serve.protocol.errors import Refusal

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_SCALARS = ("any", "bool", "float", "int", "str")
_NOT_FOR_VALIDATION = ("default", "expected", "metadata", "serialization")


Run = Callable[[Callable[[], Any]], Awaitable[Any]]


def patch_validation(run: Run) -> None:
    """Replace FastAPI's validation of the one JSON body that each route takes. `run` chooses the thread."""
    patch(utils, "request_body_to_args", partial(_validate, run))


def stopping_early(schema: core_schema.CoreSchema) -> SchemaValidator:
    return SchemaValidator(_rewritten(schema), _use_prebuilt=False)


_bounded: set[int] = set()


async def _validate(run: Run, body_fields: Sequence[Any], received_body: object, **_: object) -> Any:
    (field,) = body_fields

    def validate() -> Any:
        if id(adapter := field._type_adapter) not in _bounded:
            patch(adapter, "validator", stopping_early(adapter.core_schema))
            _bounded.add(id(adapter))
        return utils._validate_value_with_model_field(
            field=field, value=received_body, values={}, loc=("body",)
        )

    value, errors = await run(validate)
    return {field.name: value}, errors


def _rewritten(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_rewritten, schema))
    if not isinstance(schema, dict):
        return schema
    is_schema = isinstance(schema.get("type"), str)  # Otherwise it maps the names of fields.
    copy = {
        key: value if is_schema and key in _NOT_FOR_VALIDATION else _rewritten(value)
        for key, value in schema.items()
    }
    if is_schema and copy["type"] in _COLLECTIONS:
        copy["fail_fast"] = True
        if copy["type"] == "list" and (item := copy.get("items_schema")) and item["type"] not in _SCALARS:
            copy["items_schema"] = core_schema.no_info_before_validator_function(_between_items, item)
    return copy


def _between_items(item: object) -> object:
    """Python switches threads only while it runs bytecode, such as this."""
    if current_request.get().client_left.is_set():
        raise Refusal(400, "the client has left")
    return item
