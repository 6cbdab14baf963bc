"""Servers that a benchmark starts for itself: a fleet, or plain `vllm serve`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from cluster.common.client import FleetClient
from cluster.common.processes import end, send
from cluster.common.waiting import polling
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model
from serve.engine.options import command_line, engine_environment
from serve.protocol.endpoint import USAGE_VARIABLE, VLLM_KEY_VARIABLE, api_key_from_env

STOP_TIMEOUT_S = 30
# Every user can read a command line, and an engine's options may hold a secret such as `hf_token`.
_VLLM_WITH_ARGUMENTS_FROM_FILE = (
    "import json, sys; sys.argv[1:2] = json.load(open(sys.argv[1])); "
    "from vllm.entrypoints.cli.main import main; main()"
)


@dataclass(frozen=True)
class ServerProcess:
    url: str
    process: psutil.Process
    start_s: float
    """From launch until `/health` answered 200."""
    log: Path

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def memory_bytes(self) -> int:
        """Proportional set size, which counts a shared page once."""
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Suspend the server, so that its idle work does not slow another one that is being timed."""
        processes = list(filter(_runs, self.processes()))
        try:
            send(processes, signal.SIGSTOP)
            yield
        finally:
            send(processes, signal.SIGCONT)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def fleet_server(fleet: Fleet, *flags: str) -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "fleet.yaml")
        file.write_text(fleet.model_dump_json(exclude_none=True))
        command = [sys.executable, "-m", "cluster", "serve", str(file), *flags]
        with started("specfleet", command, {USAGE_VARIABLE: folder}) as server:
            yield server


@contextlib.contextmanager
def vllm_server(model: Model, options: Mapping[str, object]) -> Iterator[ServerProcess]:
    """`vllm serve` with these options, in the environment that a replica of `model` would have."""
    flags = command_line({**options, "model": None, "host": "127.0.0.1"})
    env = {"VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"} | engine_environment(model)
    env[VLLM_KEY_VARIABLE] = api_key_from_env()  # The key that our requests carry, if any.
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder, "arguments.json")
        arguments.write_text(json.dumps(["serve", model.model, *flags]))
        command = [sys.executable, "-c", _VLLM_WITH_ARGUMENTS_FROM_FILE, str(arguments)]
        with started("vLLM", command, env) as server:
            yield server


@contextlib.contextmanager
def started(name: str, command: Sequence[str], env: Mapping[str, str]) -> Iterator[ServerProcess]:
    port, began = free_port(), time.monotonic()
    client = FleetClient(f"http://127.0.0.1:{port}")
    with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log") as log:
        process = psutil.Popen(
            [*command, "--port", str(port)],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with polling(0.25, activity=f"Starting {name}") as pause:
                while not client.is_healthy():
                    if process.poll() is not None:
                        ending = Path(log.name).read_text(errors="replace").splitlines()[-10:]
                        raise UserError(f"{name} did not start; its last lines follow", *ending)
                    pause()
            yield ServerProcess(client.url, process, time.monotonic() - began, Path(log.name))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                psutil.wait_procs([process], STOP_TIMEOUT_S)
                end(family)
