"""A Ray cluster of one node that listens on loopback only and contacts nobody."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.common.failures import cause, engine_error
from cluster.common.host import require_plain_masks
from cluster.common.private import write_private
from cluster.common.processes import interrupt_on_stop_signals, owning_descendants
from cluster.common.waiting import polling
from configs.errors import UserError
from serve.ray import environment, node
from serve.ray.controller import serve_settings

FORCED_ENV = {
    **environment.LOOPBACK_ONLY,
    **environment.NO_USAGE_STATS,
    "RAY_AUTH_MODE": "token",  # Ray runs any code that reaches its ports, and other users share loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
DEFAULT_ENV = environment.LESS_POLLING | environment.NORMAL_PRIORITY
POLL_S = 0.5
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
        with polling(POLL_S) as pause:
            while not self._all_running():
                tick()
                pause()

    def _all_running(self) -> bool:
        """Raises the cause, if an application has failed."""
        from ray import serve

        states = serve.status().applications
        for name, state in states.items():
            if state.status == "DEPLOY_FAILED":
                messages = [state.message, *(deployment.message for deployment in state.deployments.values())]
                raise UserError(f"{name} could not start: {self._cause(messages)} (logs: {self.logs})")
        return all(state.status == "RUNNING" for state in states.values())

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
    write_private(cluster.token, secrets.token_hex(32).encode())
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(
        DEFAULT_ENV | dict(os.environ) | FORCED_ENV | {"RAY_AUTH_TOKEN_PATH": str(cluster.token)}
    )
    from ray import serve  # Ray reads the variables above on import.

    node.start_single(cluster.folder, cluster.rays_folder, _OBJECT_STORE_BYTES, {"HF_HUB_OFFLINE": "1"})
    interrupt_on_stop_signals()  # Ray has put in a handler of its own.
    logging.getLogger("ray.serve").disabled = True
    serve.start(**serve_settings())


def _stop_ray() -> None:
    import ray

    ray.shutdown()
