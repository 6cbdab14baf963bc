import pytest

from tests.models import build_tiny

pytest.register_assert_rewrite("tests.endpoint", "tests.parity")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return build_tiny(tmp_path_factory.mktemp("tiny"))
