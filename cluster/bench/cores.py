"""Benchmarking a pool on a CPU: giving the target and the pool separate cores, and killing the pool."""

import contextlib
import os
import signal
from collections.abc import Iterator

import psutil

from cluster.bench.servers import ServerProcess
from cluster.common.processes import send
from cluster.common.waiting import polling
from configs.errors import UserError
from configs.schema.fleet import Model
from configs.schema.pool import pool_cores
from serve.pool.process import PROCESS_NAME

REPLACEMENT_S = 120


def spared_cores(model: Model) -> int:
    """How many of this host's cores are the pool's."""
    if (spared := pool_cores(model)) >= len(os.sched_getaffinity(0)):
        raise UserError(f"the pool takes {spared} core(s), which leaves none of this host's for the target")
    return spared


def confine(server: ServerProcess, spared: int) -> None:
    """The target's engine gets its cores to itself. Ray and the HTTP server share the pool's."""
    cores = sorted(os.sched_getaffinity(0))
    targets = {each for engine in _named(server, "EngineCore") for each in (engine, *engine.children(True))}
    for process in server.processes() if spared else ():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores[:-spared] if process in targets else cores[-spared:])


@contextlib.contextmanager
def pool_dead(fleet: ServerProcess) -> Iterator[None]:
    """Kill the pool, and suspend the replacement that Ray starts until the block ends."""
    doomed = _named(fleet, PROCESS_NAME)
    replicas = {process.ppid() for process in doomed}
    send(doomed, signal.SIGKILL)
    with polling(0.5, REPLACEMENT_S) as pause:
        while len(successors := _successors(fleet, replicas)) < len(doomed):
            if not pause():
                raise UserError("Ray has not replaced the pool that was killed")
    send(successors, signal.SIGSTOP)
    try:
        yield
    finally:
        send(successors, signal.SIGCONT)


def _successors(fleet: ServerProcess, old_replicas: set[int]) -> list[psutil.Process]:
    new = [each for each in _named(fleet, "ServeReplica:pool-") if each.pid not in old_replicas]
    return [child for replica in new for child in replica.children() if "spawn_main" in _title(child)]


def _named(server: ServerProcess, name: str) -> list[psutil.Process]:
    return [process for process in server.processes() if name in _title(process)]


def _title(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""
