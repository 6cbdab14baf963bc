from unittest.mock import patch

import yaml
from huggingface_hub import constants
from typer.testing import CliRunner

from cluster.cli import app


def run(source, *flags):
    words = ["cluster", "kubernetes", source, "--image", "specfleet:test", *flags]
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def printed(source, *flags):
    """Each object, by its kind."""
    return {each["kind"]: each for each in yaml.safe_load_all(run(source, *flags).stdout)}
