import pytest

from cluster.common import host
from configs.errors import UserError
from configs.schema.fleet import Fleet


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "stat"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon 300\nfile 9000\n"),
        ("5:cpu:/x\n4:memory:/box", "memory/box", "memory.limit_in_bytes", "total_rss 300\n"),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, membership, folder, limit_file, stat):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / limit_file).write_text("1000\n")
    (tmp_path / folder / "memory.stat").write_text(stat)
    (tmp_path / "membership").write_text(membership)
    assert host.available_memory(tmp_path, tmp_path / "membership") == 700


def test_a_reserved_port_is_refused_to_a_second_fleet_before_anything_listens():
    with host.reserved_port("127.0.0.1", 0) as port, pytest.raises(UserError, match="already in use"):
        host.reserved_port("127.0.0.1", port).__enter__()


@pytest.mark.parametrize(
    ("resources", "cause"), [({"GPU": 2.0}, "needs 4 GPU.* sees 2"), ({"GPU": 8.0}, "asks for MI355X")]
)
def test_a_replica_that_fits_nowhere_is_refused(resources, cause):
    model = {"name": "big", "model": "a/b", "accelerator": "mi355x", "tensor_parallel": 4}
    with pytest.raises(UserError, match=cause):
        host.require_gpus(Fleet.model_validate({"models": [model]}), resources)
