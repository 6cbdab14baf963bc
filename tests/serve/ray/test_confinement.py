"""Only `serve/ray` uses Ray's private names. import-linter sees neither attributes nor Ray's submodules."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PRIVATE_MODULE = re.compile(r"ray(\.\w+)*\.(_[a-z]\w*|experimental|core)\b")
PRIVATE_ATTRIBUTES = {
    "_bound_deployment",
    "_deployment_config",
    "_replica_config",
    "_replica_info",
    "_router",
}
PRIVATE_KEYWORDS = {
    "_internal",
    "_blocking",
    "_by_reference",
    "_check_exists",
    "_node_ip_address",
    "_temp_dir",
}
PRIVATE_VARIABLE = re.compile(r"(__RAY_|RAY_SERVE_|RAY_[a-z])\w+")


def is_private(node):
    match node:
        case ast.Import(names=names):
            return any(PRIVATE_MODULE.match(each.name) for each in names)
        case ast.ImportFrom(module=module, names=names):
            return any(PRIVATE_MODULE.match(f"{module}.{each.name}") for each in names)
        case ast.Attribute(value=ast.Name(id="self")):
            return False
        case ast.Attribute(attr=name):
            return name in PRIVATE_ATTRIBUTES or bool(PRIVATE_MODULE.match(ast.unparse(node)))
        case ast.keyword(arg=str(name)):
            return name in PRIVATE_KEYWORDS or bool(PRIVATE_VARIABLE.fullmatch(name))
        case ast.Constant(value=str(text)):
            return bool(PRIVATE_VARIABLE.fullmatch(text))
    return False


def private_lines(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_private(node)})


def test_no_other_folder_uses_a_private_name_of_rays():
    files = [
        path
        for package in ("autoscale", "cluster", "configs", "serve")
        for path in (ROOT / package).rglob("*.py")
    ]
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in files
        if not path.is_relative_to(ROOT / "serve" / "ray")
        for line in private_lines(path.read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.state",
        "from ray.experimental import internal_kv",
        "from ray.serve.context import _get_global_client",
        "ray._raylet.GcsClient()",
        "target.target._bound_deployment",
        "serve.delete(name, _blocking=False)",
        "env = {'RAY_worker_niceness': '0'}",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert private_lines(source) == [1]
