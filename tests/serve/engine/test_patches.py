"""The list of patches is complete, and the upstream code behind each is still what it was written for.

After reviewing the patches that fail against a new vLLM, record its source with

    python -m tests.serve.engine.test_patches
"""

import ast
import functools
import hashlib
import importlib.util
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import serve.engine
from serve.engine.patches.catalog import PATCHES
from serve.engine.patches.install import patch, patched

ENGINE = Path(serve.engine.__file__).parent
DIGESTS = Path(__file__).with_name("upstream_digests.json")
TARGETS = sorted({target for each in PATCHES for target in each.upstream})
UPSTREAM_PACKAGES = ("vllm", "fastapi", "starlette", "transformers")
PYTHON_NAMES = {"_asdict", "_exit", "_replace"}
TORCH_NAMES = {"_C", "_is_mkldnn_bf16_supported", "_is_mkldnn_fp16_supported", "_op", "_schema"}


@functools.cache
def read_module(name):
    """From its file, since an imported module may be patched already, or may need a GPU."""
    package, *parts = name.split(".")
    path = Path(importlib.util.find_spec(package).origin).parent.joinpath(*parts)
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    return text.splitlines(), ast.parse(text)


def digest(target):
    """Of the target's source, with its decorators. None if it is gone."""
    module, qualified_name = target.split(":")
    try:
        lines, node = read_module(module)
        for name in qualified_name.split("."):
            node = [child for child in node.body if defined_name(child) == name][-1]
    except (FileNotFoundError, IndexError):
        return None
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
    return hashlib.sha256("\n".join(lines[first - 1 : node.end_lineno]).encode()).hexdigest()[:16]


def defined_name(node):
    return (
        getattr(node.target, "id", None) if isinstance(node, ast.AnnAssign) else getattr(node, "name", None)
    )


def names_to_list(source):
    """What the code patches or assigns to in upstream's classes and modules, and others' private names."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith(UPSTREAM_PACKAGES)
        for alias in node.names
    }
    names = set()
    for node in nodes:
        match node:
            case ast.Call(ast.Name("patch" | "patched" | "setattr"), [_, ast.Constant(name), _]):
                names.add(name)
            case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner in imported:
                names.add(name)
            case ast.Attribute(owner, name) if re.match("_[^_]", name) and ast.unparse(owner) != "self":
                names.add(name)
    return names - PYTHON_NAMES - TORCH_NAMES


@pytest.mark.parametrize("target", TARGETS)
def test_upstream_is_as_it_was_when_the_patch_was_reviewed(target):
    found = digest(target)
    reasons = "\n".join(f"{each.file}: {each.reason}" for each in PATCHES if target in each.upstream)
    advice = f"Review whether these are still needed and correct; see the top of this file.\n{reasons}"
    assert found, f"{target} is gone. {advice}"
    assert found == json.loads(DIGESTS.read_text()).get(target), f"{target} has changed. {advice}"


def test_every_patch_and_private_name_in_our_code_is_listed():
    unlisted = {}
    for path in ENGINE.rglob("*.py"):
        file = str(path.relative_to(ENGINE))
        listed = {name for each in PATCHES if each.file == file for name in each.names}
        if names := names_to_list(path.read_text()) - listed:
            unlisted[file] = names
    assert unlisted == {}


def test_each_way_of_patching_is_noticed():
    source = "from vllm import A\nA.a = 1\npatch(x, 'b', 1)\nsuper()._c()\nself.x._d\nself._own = x.public"
    assert names_to_list(source) == {"a", "b", "_c", "_d"}


def test_nothing_is_listed_that_our_code_no_longer_has():
    for each in PATCHES:
        words = set(re.findall(r"\w+", (ENGINE / each.file).read_text()))
        assert set(each.names) <= words, each.file
    assert sorted(json.loads(DIGESTS.read_text())) == TARGETS


def test_only_a_listed_attribute_that_exists_can_be_patched():
    owner = SimpleNamespace(post_step="stock", unlisted="stock")
    with pytest.raises(LookupError, match="catalog"):
        patch(owner, "unlisted", "ours")
    with pytest.raises(AttributeError):
        patch(owner, "propose", "ours")
    with patched(owner, "post_step", "ours") as original:
        assert (original, owner.post_step) == ("stock", "ours")
    assert vars(owner) == {"post_step": "stock", "unlisted": "stock"}


if __name__ == "__main__":
    DIGESTS.write_text(json.dumps({target: digest(target) for target in TARGETS}, indent=2) + "\n")
