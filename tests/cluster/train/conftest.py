import json

import pytest
import yaml

from tests.cluster.train.tiny import ENGINE, PROMPTS, build_target


@pytest.fixture(scope="package")
def place(tiny, tmp_path_factory):
    """A folder with a tiny target, its fleet file and prompts."""
    root = tmp_path_factory.mktemp("training")
    build_target(root / "target", tiny / "target")
    model = {"name": "tiny", "model": "./target", "accelerator": "cpu", "engine": ENGINE}
    (root / "fleet.yaml").write_text(yaml.safe_dump({"models": [model]}))
    (root / "sums.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in PROMPTS))
    return root
