import pytest

from tests.endpoint import ONE_THREAD
from tests.parity import ENGINE
from tests.serve.failover.checkpoint import build_chatty
from tests.serve.failover.cutting import cutting

PARSERS = {
    "reasoning_parser": "deepseek_r1",
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "structured_outputs_config": {"enable_in_reasoning": True},
    "enable_prompt_tokens_details": True,
}


@pytest.fixture(scope="session")
def chatty(tiny, tmp_path_factory):
    """A model for a fleet file."""
    root = build_chatty(tiny, tmp_path_factory.mktemp("chatty"))
    return {
        "name": "chat",
        "model": str(root / "target"),
        "accelerator": "cpu",
        "engine": ENGINE | PARSERS,
        "env": ONE_THREAD,
        "speculation": {"drafter": str(root / "drafter"), "k": 3, "max_k": 3},
    }


@pytest.fixture(scope="package")
def engine(chatty):
    with cutting(chatty) as endpoint:
        yield endpoint
