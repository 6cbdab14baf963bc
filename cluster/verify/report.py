"""What `verify --report` writes: one file that says what was run, on what, and what came of it."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from cluster.common.host import vllm_builds
from cluster.verify.verdict import CheckResult, Evidence
from configs.schema.credentials import hidden
from configs.schema.fleet import Model
from serve.engine.options import engine_options


def full_report(model: Model, checks: Sequence[CheckResult], evidence: Evidence) -> dict[str, object]:
    """It has no secret and no text: of `env`, only the names. Token ids appear only where parity differs."""
    setup = {
        "versions": {name: metadata.version(name) for name in ("specfleet", "ray", "torch")} | vllm_builds(),
        "gpus": [
            name.read_text().strip() for name in Path("/sys/class/drm").glob("card*/device/product_name")
        ],
        "options": hidden(engine_options(model)),
        "env": sorted(model.env),
    }
    return {"ok": all(check.ok for check in checks), "checks": checks, "evidence": evidence, "setup": setup}
