"""Reading YAML safely, and remembering the line of each key for error messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from configs.errors import UserError
from configs.files.text_file import read_text

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_CHARACTERS = 16 * MAX_BYTES
MAX_DEPTH = 32

Key = Sequence[str | int]


@dataclass(frozen=True)
class YamlFile:
    path: Path
    data: object
    root: yaml.Node

    def where(self, key: Key) -> str:
        """`fleet.yaml:7: models[0].name`. For an absent or inherited key, the line of what should hold it."""
        node = self.root
        mark = own = node.start_mark
        for part in key:
            if not (found := _child(node, part)):
                break
            node, mark = found
            own = mark if mark.name == str(self.path) else own
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
        inherited = "" if mark is own else f" (from {Path(mark.name).name}:{mark.line + 1})"
        return f"{self.path}:{own.line + 1}" + (f": {name}{inherited}" if name else "")

    def with_root(self, root: yaml.Node) -> "YamlFile":
        """This file, holding nodes that may have been read from others."""
        _nodes(self.path, root)
        return YamlFile(self.path, _Loader("").construct_document(root), root)


class _Loader(yaml.SafeLoader):
    """Keeps as text what YAML 1.1 would turn into something else: `0123`, `12:30` and `2026-01-31`."""

    def whole_number(self, node: yaml.ScalarNode) -> int | str:
        return str(node.value) if re.match(r"[-+]?0\d|.*:", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.whole_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_yaml(path: Path) -> YamlFile:
    return parse_yaml(read_text(path, MAX_BYTES), path)


def parse_yaml(text: str, path: Path) -> YamlFile:
    # Text copied from a web page is often indented with no-break spaces.
    text = re.sub(r"(?m)^[- \xa0]+|:\xa0+", lambda found: found[0].replace("\xa0", " "), text)
    try:
        loader = _Loader(text)
        loader.name = str(path)
        root = loader.get_single_node()
        if root is None:
            raise UserError(f"{path}: the file is empty")
        for node in _nodes(path, root):
            if isinstance(node, yaml.MappingNode):
                _refuse_duplicate_keys(path, node)
        return YamlFile(path, loader.construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        fix = "; indent with spaces, not tabs" if r"'\t'" in cause else ""
        raise UserError(f"{path}{line}: not valid YAML: {cause}{fix}") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{path}: nested more than {MAX_DEPTH} deep") from None


def dump_yaml(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=110)


def spelt(key: str) -> str:
    """`--max-model-len` and `max-model-len` are `max_model_len`."""
    return key.lstrip("-").replace("-", "_")


def _nodes(path: Path, root: yaml.Node) -> list[yaml.Node]:
    """Every value, once for each alias of it. Refuses aliases that would expand without bound."""
    nodes, characters = [], 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        nodes.append(node)
        if depth > MAX_DEPTH:
            raise UserError(f"{path}:{node.start_mark.line + 1}: nested more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(value, depth + 1) for _, value in node.value]
            characters += sum(len(key.value) for key, _ in node.value)
        else:
            characters += len(node.value)
        if len(nodes) > MAX_VALUES or characters > MAX_CHARACTERS:
            raise UserError(
                f"{path}: holds more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters "
                "once its aliases are expanded"
            )
    return nodes


def _refuse_duplicate_keys(path: Path, mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{path}:{line}: a key must be plain text")
        if key.value in lines:
            raise UserError(f"{path}:{line}: `{key.value}` is already on line {lines[key.value]}")
        lines[key.value] = line


def _child(node: yaml.Node, part: str | int) -> tuple[yaml.Node, yaml.Mark] | None:
    if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
        return node.value[part], node.value[part].start_mark
    if isinstance(node, yaml.MappingNode):
        for key, value in reversed(node.value):  # Merged keys stand first, and lose.
            if spelt(key.value) == part:
                return value, key.start_mark
    return None
