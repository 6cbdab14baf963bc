import pytest

from cluster.common import host
from cluster.common.checked_fleet import checked_fleet
from configs.errors import UserError
from tests.configs.checking import write
from tests.configs.published import QWEN, dflash


@pytest.fixture(autouse=True)
def _on_a_gpu_host(monkeypatch):
    monkeypatch.setattr(host, "default_accelerator", lambda: "gpu")


def test_the_accelerator_and_the_method_are_filled_in(tmp_path):
    (model,) = checked_fleet(str(write(tmp_path, QWEN, dflash(QWEN)))).models
    assert (model.accelerator, model.speculation.method) == ("gpu", "dflash")


def test_the_preflights_problems_are_raised(tmp_path):
    with pytest.raises(UserError, match="hidden size of 2560"):
        checked_fleet(str(write(tmp_path, QWEN, dflash(QWEN, hidden_size=2560))))
