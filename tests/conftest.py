import os
from pathlib import Path

import pytest

from tests.models import build_tiny

pytest.register_assert_rewrite("tests.endpoint", "tests.parity")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (str(Path(__file__).with_name("quick_start")), os.environ.get("PYTHONPATH")))
)
os.environ.setdefault("SPECFLEET_PROFILE_SECONDS", "0")  # It would add 20 s to the start of each fleet.


@pytest.fixture(scope="session", autouse=True)
def _usage_is_kept_apart(tmp_path_factory):
    os.environ["SPECFLEET_USAGE_DIR"] = str(tmp_path_factory.mktemp("usage"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return build_tiny(tmp_path_factory.mktemp("tiny"))
