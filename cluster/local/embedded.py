"""A Ray cluster of one node that listens on loopback only and contacts nobody."""

import contextlib
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.common.failures import cause, engine_error
from cluster.common.host import require_plain_masks
from cluster.common.private import write_private
from cluster.common.processes import interrupt_on_stop_signals, owning_descendants
from configs.errors import UserError
from serve.ray.hooks import serve_settings

_ISOLATED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # Ray reports even that reporting is off.
    "RAY_AUTH_MODE": "token",  # Ray runs any code that reaches its ports, and other users share loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Idle, Ray polls with an eighth of a core. On a CPU, each poll also stalls all of the engine's threads.
_CALM = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_worker_niceness": "0",  # Engines inherit it. At Ray's 15, every other process would go before them.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
_OBJECT_STORE_BYTES = 128 << 20  # Frames travel by gRPC, so the store stays empty.
_LONGEST_TEMP_PATH = 16  # Ray puts sockets deep inside it, and a socket's path has 107 bytes at most.


@dataclass(frozen=True)
class EmbeddedCluster:
    folder: Path
    """Closed to other users."""

    @property
    def token(self) -> Path:
        return self.folder / "token"

    @property
    def rays_folder(self) -> Path:
        """Ray opens it to every user, so it lies inside ours."""
        return self.folder / "ray"

    @property
    def logs(self) -> Path:
        return self.rays_folder / "session_latest" / "logs"

    def resources(self) -> dict[str, float]:
        import ray

        return dict(ray.cluster_resources())

    def run(self, applications: Sequence[Any], tick: Callable[[], None]) -> None:
        """Deploy, and wait until all are running."""
        from ray import serve

        serve.run_many(
            applications, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
        while True:
            states = serve.status().applications
            for name, state in states.items():
                if state.status == "DEPLOY_FAILED":
                    messages = [
                        state.message,
                        *(deployment.message for deployment in state.deployments.values()),
                    ]
                    raise UserError(f"{name} could not start: {self._cause(messages)} (logs: {self.logs})")
            if all(state.status == "RUNNING" for state in states.values()):
                return
            tick()
            time.sleep(0.5)

    def _cause(self, messages: list[str]) -> str:
        return cause("\n".join(messages), lambda: engine_error(self.logs.glob("worker-*")))


@contextlib.contextmanager
def embedded_cluster() -> Iterator[EmbeddedCluster]:
    """Its folder stays afterwards, for the logs."""
    require_plain_masks()
    parent = tempfile.gettempdir()
    folder = Path(
        tempfile.mkdtemp(prefix="fleet-", dir=parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp")
    )
    cluster = EmbeddedCluster(folder)
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.token.unlink, missing_ok=True)
        stack.enter_context(owning_descendants())
        _start_ray(cluster)
        stack.callback(_stop_ray)
        yield cluster


def _start_ray(cluster: EmbeddedCluster) -> None:
    folder, token = cluster.folder, cluster.token
    write_private(token, secrets.token_hex(32).encode())
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(_CALM | dict(os.environ) | _ISOLATED | {"RAY_AUTH_TOKEN_PATH": str(token)})
    import ray  # It reads the variables above on import.
    from ray import serve

    # Ray probes cloud metadata addresses unless its home holds this file. Workers get the real home.
    home = str(Path.home())
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=_OBJECT_STORE_BYTES,
            runtime_env={"env_vars": {"HOME": home, "HF_HUB_OFFLINE": "1"}},
            _temp_dir=str(cluster.rays_folder),
        )
    finally:
        os.environ["HOME"] = home
    node = ray._private.worker._global_node
    for unused in (node.kill_log_monitor, node.kill_monitor, node.kill_dashboard):  # They poll for nobody.
        unused(check_alive=False)
    interrupt_on_stop_signals()  # Ray has put in a handler of its own.
    logging.getLogger("ray.serve").disabled = True
    serve.start(**serve_settings())


def _stop_ray() -> None:
    import ray

    ray.shutdown()
