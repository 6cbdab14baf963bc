"""The private names of Ray's that `serve/ray` relies on. No cluster starts.

If one fails after an upgrade, read Ray's change before you update the list.
"""

import hashlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import ray

from serve.ray import environment, launcher, node

RAY = Path(ray.__file__).parent
SCHEDULER = "serve._private.deployment_scheduler:DeploymentScheduler"
STATE = "serve._private.deployment_state"

# What we replace, wrap or change from outside, with a digest of the source that the patch was written for.
PATCHED = {
    f"{SCHEDULER}._pack_schedule_replica": "4bdea6e422fa",
    f"{SCHEDULER}._get_replicas_to_stop": "e8aa1f5ec00d",
    f"{STATE}:DeploymentReplica.stop": "43539f53bdc8",
    f"{STATE}:DeploymentState.recover_target_state_from_checkpoint": "f480326ce536",
    "serve._private.replica:add_port_to_grpc_server": "bb26269820ad",
    "serve.autoscaling_policy:_apply_autoscaling_config": "e5619570b45f",
    "serve.autoscaling_policy:_apply_delay_logic": "beb02da8cc3b",
}

# What we call, with the parameters that we pass by position, and then those that we pass by name.
CALLED = {
    f"{SCHEDULER}._build_pack_placement_candidates": ("self scheduling_request", ""),
    f"{SCHEDULER}._filter_nodes_by_label_selector": ("self available_nodes required_labels node_labels", ""),
    "_common.utils:get_system_memory": ("", ""),
    "_private.node:Node.kill_dashboard": ("self", "check_alive"),
    "_private.node:Node.kill_log_monitor": ("self", "check_alive"),
    "_private.node:Node.kill_monitor": ("self", "check_alive"),
    "_private.state:available_resources_per_node": ("", ""),
    "_private.utils:get_used_memory": ("", ""),
    "_raylet:InnerGcsClient.drain_node": ("self node_id reason reason_message deadline_timestamp_ms", ""),
    "_raylet:InnerGcsClient.get_all_node_info": ("self", "timeout"),
    "_raylet:InnerGcsClient.get_draining_nodes": ("self", "timeout"),
    "_raylet:InnerGcsClient.internal_kv_del": ("self key del_by_prefix namespace timeout", ""),
    "_raylet:InnerGcsClient.internal_kv_get": ("self key namespace timeout", ""),
    "_raylet:InnerGcsClient.internal_kv_keys": ("self prefix namespace timeout", ""),
    "_raylet:InnerGcsClient.internal_kv_put": ("self key value overwrite namespace timeout", ""),
    "experimental.internal_kv:_initialize_internal_kv": ("gcs_client", ""),
    "experimental.internal_kv:internal_kv_get_gcs_client": ("", ""),
    "serve._private.client:ServeControllerClient.get_deployment_info": ("self name app_name", ""),
    "serve._private.client:ServeControllerClient.get_serve_details": ("self", ""),
    "serve._private.logging_utils:get_serve_logs_dir": ("", ""),
    "serve._private.request_router:PendingRequest": ("", "args kwargs metadata"),
    "serve._private.request_router:RunningReplica.try_send_request": ("self pr", "with_rejection"),
    "serve.context:_get_global_client": ("", "raise_if_no_controller_running"),
    "serve.handle:DeploymentHandle._init_router_and_get_metadata": ("self", ""),
    "serve.handle:DeploymentHandle.options": ("self", "_by_reference"),
    "serve:Deployment": ("name deployment_config replica_config version", "_internal"),
    "serve:delete": ("name", "_blocking"),
    "serve:get_deployment_handle": ("deployment_name app_name", "_check_exists"),
}

# Attributes, flags and other words that have no signature, by the file that defines them.
MENTIONED = {
    "_common/constants.py": ["__internal_head__"],
    "_private/ray_constants.py": [*environment.calling_at_start("ray.init")],
    "_private/services.py": ["--gcs-address=", "--node_ip_address=", "--node_id=", "--log_dir="],
    "_private/worker.py": ['"_node_ip_address"', '"_temp_dir"', "_global_node ="],
    "dashboard/modules/usage_stats/usage_stats_head.py": ["~/ray_bootstrap_config.yaml"],
    "autoscaler/tags.py": ['"ray-node-status"', '"waiting-for-ssh"', '"update-failed"', '"up-to-date"'],
    "serve/_private/client.py": ["self._controller"],
    "serve/_private/cluster_node_info_cache.py": [
        "def get_alive_node_ids",
        "def get_total_resources_per_node",
    ],
    "serve/_private/deployment_scheduler.py": [
        "self._cluster_node_info_cache =",
        "self._deployments:",
        "self._launching_replicas:",
        "self._running_replicas:",
    ],
    "serve/_private/deployment_state.py": ["self._replica_has_started"],
    "serve/_private/replica.py": ["add_port_to_grpc_server("],
    "serve/_private/request_router/replica_wrapper.py": ["self._replica_info ="],
    "serve/_private/request_router/request_router.py": ["def curr_replicas"],
    "serve/_private/router.py": ["self._asyncio_router =", "def request_router"],
    "serve/handle.py": ["self._router"],
}

# Ray reads a variable either in one of these, or in its C++ core, which drops the prefix `RAY_`.
READERS = (
    "_common/usage/usage_constants.py",
    "_common/usage/usage_lib.py",
    "_private/accelerators/amd_gpu.py",
    "_private/accelerators/nvidia_gpu.py",
    "_private/ray_constants.py",
    "autoscaler/_private/constants.py",
    "dashboard/modules/reporter/reporter_consts.py",
    "serve/_private/constants.py",
)


def resolve(name):
    return pkgutil.resolve_name(f"ray.{name}")


def digest(name):
    return hashlib.sha256(inspect.getsource(resolve(name)).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", PATCHED)
def test_what_we_patch_has_not_changed(name):
    assert digest(name) == PATCHED[name], "check that the patch is still right and needed, then record this"


@pytest.mark.parametrize("name", CALLED)
def test_what_we_call_takes_the_arguments_that_we_pass(name):
    by_position, by_name = (names.split() for names in CALLED[name])
    signature = inspect.signature(resolve(name))
    assert list(signature.parameters)[: len(by_position)] == by_position
    assert set(by_name) <= signature.parameters.keys()
    signature.bind(*by_position, **dict.fromkeys(by_name))


@pytest.mark.parametrize("file", MENTIONED)
def test_what_we_read_is_still_defined(file):
    source = (RAY / file).read_text()
    assert [word for word in MENTIONED[file] if word not in source] == []


def test_ray_reads_every_variable_that_we_set():
    groups = [group for name, group in vars(environment).items() if name.isupper() and type(group) is dict]
    names = {name for group in (*groups, environment.head_state_in("")) for name in group}
    names -= environment.LOCAL_COLLECTIVES.keys()
    python = "".join((RAY / file).read_text() for file in READERS)
    core = (RAY / "_raylet.so").read_bytes()

    def is_read(name):
        return f'"{name}"' in python or name.removeprefix("RAY_").encode() + b"\0" in core

    assert sorted(name for name in names if not is_read(name)) == []
    assert not is_read("RAY_no_such_setting")


def test_the_launchers_internals_are_where_we_look_for_them(tmp_path):
    command = launcher.autoscaler_command("head:1", tmp_path, tmp_path)
    accepted = re.findall(r'"(--[\w-]+)"', Path(launcher.autoscaler_script()).read_text())
    assert {word.partition("=")[0] for word in command if word.startswith("--")} <= set(accepted)
    assert launcher.is_autoscaler(command, "head:1")
    assert not launcher.is_autoscaler(command, "head:2")
    assert launcher.state_file(tmp_path, "c") == tmp_path / "cluster-c.state"
    assert {"key", "BatchMode=yes"} <= set(launcher.ssh_options("key"))


def test_a_node_can_be_drained_as_preempted():
    assert resolve("core.generated.autoscaler_pb2:DRAIN_NODE_REASON_PREEMPTION")


def test_ray_tells_the_hosts_memory():
    assert 0 < node.used_memory() <= node.total_memory()
