"""Reading YAML safely, and remembering the line of each key for error messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from configs.errors import UserError
from configs.text_file import read_text

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 32

Key = Sequence[str | int]


@dataclass(frozen=True)
class YamlFile:
    path: Path
    data: object
    root: yaml.Node

    def where(self, key: Key) -> str:
        """`fleet.yaml:7: models[0].name`. For an absent key, the line is that of what should hold it."""
        node, line = self.root, self.root.start_mark.line
        for part in key:
            if found := _child(node, part):
                node, line = found
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
        return f"{self.path}:{line + 1}" + (f": {name}" if name else "")


def read_yaml(path: Path) -> YamlFile:
    text = read_text(path, MAX_BYTES)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            raise UserError(f"{path}: the file is empty")
        _inspect(path, root)
        return YamlFile(path, loader.construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cure = "; indent with spaces, not tabs" if r"'\t'" in cause else ""
        raise UserError(f"{path}{line}: not valid YAML: {cause}{cure}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{path}: nested more than {MAX_DEPTH} deep") from None


def _inspect(path: Path, root: yaml.Node) -> None:
    """Refuse duplicate keys, and aliases that would expand without bound."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise UserError(f"{path}:{node.start_mark.line + 1}: nested more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{path}:{line}: a key must be plain text")
                if key.value in lines:
                    raise UserError(f"{path}:{line}: `{key.value}` is already on line {lines[key.value]}")
                lines[key.value] = line
                pending.append((value, depth + 1))
    raise UserError(f"{path}: holds more than {MAX_VALUES:,} values once its aliases are expanded")


def _child(node: yaml.Node, part: str | int) -> tuple[yaml.Node, int] | None:
    if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
        return node.value[part], node.value[part].start_mark.line
    if isinstance(node, yaml.MappingNode):
        for key, value in reversed(node.value):  # Merged keys stand first, and lose.
            if key.value.lstrip("-").replace("-", "_") == part:
                return value, key.start_mark.line
    return None
