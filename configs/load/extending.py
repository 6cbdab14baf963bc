"""`extends` and a recipe's `drafters`. YAML nodes are merged, so each key keeps its file and line."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from configs.errors import UserError
from configs.files.yaml_file import YamlFile, read_yaml, spelt
from configs.load.catalogue import Source, find
from configs.schema.fleet import Checkpoint
from configs.schema.policy import policy_names

MAX_CHAIN = 8
NO_SPECULATION = ("off", "false", "no", "none")

_TAG = "tag:yaml.org,2002:"
_CHECKPOINT = TypeAdapter(Checkpoint)


@dataclass(frozen=True)
class _Layer:
    """What one file says of a model."""

    keys: MappingNode
    is_drafter: bool = False
    """Whether it is one of a recipe's `drafters`. Replacing the drafter then drops the whole layer."""


_Stack = list[_Layer]


def read_extended(source: Source) -> YamlFile:
    """The file, as if all that it inherits were written in it."""
    file = read_yaml(source.path)
    models = _get(file.root, "models")
    stacks = _stacks(file, source, (source.path.resolve(),))
    if not stacks:
        return file
    assert isinstance(file.root, MappingNode)
    root = _without(file.root, "extends", "drafters")
    merged = SequenceNode(f"{_TAG}seq", [_model(stack) for stack in stacks], (models or root).start_mark)
    return file.with_root(_with(root, "models", merged))


def _stacks(file: YamlFile, source: Source, chain: tuple[Path, ...]) -> list[_Stack]:
    """Each model's layers, with the base first. Empty if the file neither lists nor inherits a model."""
    inherited = _inherited(file, file.root, chain)
    entries = [_located(entry, file.path.parent) for entry in _sections(file, "models")]
    stacks = [] if entries and len(inherited) == 1 else inherited.copy()
    places = {_text(_model(stack), "name"): place for place, stack in enumerate(stacks)}
    for entry in entries:
        place = places.pop(_text(entry, "name"), None)
        base = _inherited(file, entry, chain)
        if len(base) > 1:
            raise _refusal(entry, "extends", "a model can extend only a file of one model")
        if not base and place is not None:
            base = [stacks[place]]
        elif not base and len(inherited) == 1:
            base = inherited
        stack = [*(base[0] if base else ()), _Layer(_without(entry, "extends"))]
        if place is None:
            stacks.append(stack)
        else:
            stacks[place] = stack
    if drafters := _sections(file, "drafters"):
        if len(stacks) != 1:
            raise _refusal(file.root, "drafters", "only a file of one model can list drafters")
        drafter = _Layer(_located(drafters[source.drafter], file.path.parent), is_drafter=True)
        stacks = [[*stacks[0][:-1], drafter, stacks[0][-1]] if entries else [*stacks[0], drafter]]
    if source.accelerator:
        gpu = ScalarNode(f"{_TAG}str", source.accelerator, file.root.start_mark)
        stacks = [[*below, _Layer(_with(top.keys, "accelerator", gpu))] for *below, top in stacks]
    return stacks


def _inherited(file: YamlFile, section: Node, chain: tuple[Path, ...]) -> list[_Stack]:
    node = _get(section, "extends")
    if node is None or _is_null(node):
        return []
    if not isinstance(node, ScalarNode):
        raise _refusal(section, "extends", "expected the name of one recipe or file")
    try:
        source = find(node.value.strip(), file.path.parent)
        paths = (*chain, source.path.resolve())
        if paths[-1] in chain:
            raise UserError(f"files extend each other in a cycle: {' -> '.join(path.name for path in paths)}")
        if len(paths) > MAX_CHAIN:
            raise UserError(f"more than {MAX_CHAIN} files extend one another")
        base = read_yaml(source.path)
        if not (stacks := _stacks(base, source, paths)):
            raise UserError(f"{source.path} has no `models`")
        if (version := _text(base.root, "version")) not in (None, "1"):
            raise UserError(f"{source.path} is of version {version}, and this specfleet reads version 1")
        for key, _ in base.root.value:
            if key.value not in ("version", "extends", "models", "drafters"):
                raise UserError(f"{base.where([key.value])}: unknown key")
    except UserError as error:
        raise _refusal(section, "extends", str(error)) from None
    return stacks


def _sections(file: YamlFile, key: str) -> list[MappingNode]:
    node = _get(file.root, key)
    if node is None or _is_null(node):
        return []
    if not isinstance(node, SequenceNode):
        raise _refusal(file.root, key, "expected a list; begin each entry with `- `")
    for index, entry in enumerate(node.value):
        if not isinstance(entry, MappingNode):
            raise UserError(f"{file.where([key, index])}: expected `key: value` lines")
    return list(node.value)


def _located(model: MappingNode, folder: Path) -> MappingNode:
    """A relative path is found from the file that names it, whichever file inherits it."""

    def absolute(section: MappingNode, key: str) -> MappingNode:
        node = _get(section, key)
        if not isinstance(node, ScalarNode) or node.tag != f"{_TAG}str":
            return section
        try:
            name = _CHECKPOINT.validate_python(node.value.strip(), context={"folder": folder})
        except ValidationError:  # Reported later, with the file's other mistakes.
            return section
        return _with(section, key, ScalarNode(node.tag, name, node.start_mark))

    def with_policy(section: MappingNode) -> MappingNode:
        node = _get(section, "autoscale")
        if not isinstance(node, ScalarNode) or node.tag != f"{_TAG}str":
            return section
        name = node.value.strip()
        if name.lower() in policy_names() or name.startswith("~") or not os.path.isfile(folder / name):  # noqa: PTH113
            return section
        return _with(
            section, "autoscale", ScalarNode(node.tag, str(folder.absolute() / name), node.start_mark)
        )

    speculation = _get(model, "speculation")
    if isinstance(speculation, MappingNode):
        if isinstance(pool := _get(speculation, "pool"), MappingNode):
            speculation = _with(speculation, "pool", with_policy(pool))
        model = _with(model, "speculation", absolute(speculation, "drafter"))
    return with_policy(absolute(model, "model"))


def _model(stack: _Stack) -> MappingNode:
    kept: _Stack = []
    for layer in stack:
        if kept and _replaces_drafter(_get(_flattened(kept), "speculation"), _get(layer.keys, "speculation")):
            kept = [_Layer(_without(each.keys, "speculation")) for each in kept if not each.is_drafter]
        kept.append(layer)
    model = _flattened(kept)
    return _without(model, "speculation") if _is_off(_get(model, "speculation")) else model


def _replaces_drafter(old: Node | None, new: Node | None) -> bool:
    if _is_off(new):
        return True
    methods = {re.sub(r"[-_ ]", "", name.lower()) for node in (old, new) if (name := _text(node, "method"))}
    return len(methods) > 1 or _text(new, "drafter") not in (None, _text(old, "drafter"))


def _flattened(stack: _Stack) -> MappingNode:
    model = stack[0].keys
    for layer in stack[1:]:
        model = _merged(model, layer.keys)
    return model


def _merged(base: MappingNode, top: MappingNode) -> MappingNode:
    """Mappings merge, `null` removes, a blank changes nothing, and any other value replaces."""
    below = {spelt(key.value): (key, value) for key, value in base.value}
    above = []
    for key, value in {key.value: (key, value) for key, value in top.value}.values():
        if _is_null(value) and spelt(key.value) in below:
            if value.value:
                del below[spelt(key.value)]
            continue
        _, old = below.pop(spelt(key.value), (None, None))
        both = isinstance(old, MappingNode) and isinstance(value, MappingNode)
        above.append((key, _merged(old, value) if both else value))
    return MappingNode(top.tag, [*below.values(), *above], top.start_mark)


def _get(section: Node | None, name: str) -> Node | None:
    pairs = section.value if isinstance(section, MappingNode) else []
    return next((value for key, value in reversed(pairs) if spelt(key.value) == name), None)


def _text(section: Node | None, name: str) -> str | None:
    node = _get(section, name)
    return node.value.strip() if isinstance(node, ScalarNode) and not _is_null(node) else None


def _with(section: MappingNode, name: str, node: Node) -> MappingNode:
    pairs = [(key, node if spelt(key.value) == name else value) for key, value in section.value]
    if _get(section, name) is None:
        pairs.append((ScalarNode(f"{_TAG}str", name, section.start_mark), node))
    return MappingNode(section.tag, pairs, section.start_mark)


def _without(section: MappingNode, *names: str) -> MappingNode:
    pairs = [(key, value) for key, value in section.value if spelt(key.value) not in names]
    return MappingNode(section.tag, pairs, section.start_mark)


def _is_null(node: Node) -> bool:
    return bool(node.tag == f"{_TAG}null")


def _is_off(node: Node | None) -> bool:
    return isinstance(node, ScalarNode) and node.value.lower() in (*NO_SPECULATION, "null", "~")


def _refusal(section: Node, key: str, problem: str) -> UserError:
    mark = (_get(section, key) or section).start_mark
    return UserError(f"{mark.name}:{mark.line + 1}: {key}: {problem}")
