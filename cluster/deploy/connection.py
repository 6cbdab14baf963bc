"""Finding the Ray cluster that this host belongs to, and connecting to it with its own token."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from cluster.common import host
from cluster.common.client import DEFAULT_PORT
from configs.errors import UserError
from serve.ray import environment, node

CONNECT_TIMEOUT_S = 5

_SHARED_SETTINGS = ("RAY_AUTH_", *environment.LOOPBACK_ONLY)


@dataclass(frozen=True)
class Raylet:
    """Ray's process on one host."""

    head: str
    """The cluster's address, with its port."""
    address: str
    node_id: str
    logs: Path
    env: dict[str, str]
    serving_port: int | None
    """The endpoint's port, if `specfleet serve` started it."""

    @property
    def exposure(self) -> str | None:
        """A warning, if Ray runs without authentication."""
        if self.env.get("RAY_AUTH_MODE", "").lower() == "token":
            return None
        return (
            "Ray's ports take no token, so whoever reaches them can run code on every host; "
            "start Ray with RAY_AUTH_MODE=token"
        )


def raylets() -> list[Raylet]:
    """Only this user's. Another user's process could pose as the cluster, and be sent a fleet's secrets."""
    found = []
    for process in psutil.process_iter(["name", "uids"]):
        if process.info["name"] != "raylet" or process.info["uids"].real != os.getuid():
            continue
        with contextlib.suppress(psutil.Error, KeyError):
            head, address, node_id, logs = node.parse_raylet(process.cmdline())
            port = host.port_reserved_by(process.ppid())
            found.append(Raylet(head, address, node_id, logs, process.environ(), port))
    return found


def find(address: str | None = None, port: int | None = None) -> Raylet:
    running = raylets()
    if address and address != "auto":
        return _at(address, running)
    serving = {each.serving_port: each for each in running if each.serving_port}
    started = {each.head: each for each in running if not each.serving_port}
    if port in serving:
        return serving[port]
    if len(started) > 1:
        raise UserError(f"this host is in several clusters; choose with --address: {', '.join(started)}")
    if started:
        return next(iter(started.values()))
    if port is None and (len(serving) == 1 or DEFAULT_PORT in serving):
        return serving.get(DEFAULT_PORT) or next(iter(serving.values()))
    if serving:
        ports = ", ".join(map(str, sorted(serving)))
        raise UserError(f"`specfleet serve` runs here on {ports}; choose with --port")
    raise UserError(
        "no Ray cluster of yours runs on this host; start one with `ray up` or `specfleet serve`, "
        "or run this on one of its hosts with `ray exec`"
    )


def _at(address: str, running: list[Raylet]) -> Raylet:
    name, colon, port = address.rpartition(":")
    if "://" in address or not (colon and port.isdecimal()):
        raise UserError(f"--address is the head's HOST:PORT, such as 10.0.0.1:6379; found {address!r}")
    wanted = host.resolve_address(name.strip("[]"), "--address")
    for each in running:
        head, _, its_port = each.head.rpartition(":")
        same = wanted == host.resolve_address(head.strip("[]"), "--address") or host.is_loopback(wanted)
        if same and its_port == port:
            return each
    raise UserError(f"this host is not in a cluster of yours at {address}; run this on one of its hosts")


def answers(head: str) -> bool:
    name, _, port = head.rpartition(":")
    with contextlib.suppress(OSError), socket.create_connection((name.strip("[]"), port), CONNECT_TIMEOUT_S):
        return True
    return False


def adopt_settings(raylet: Raylet) -> None:
    """Take over the raylet's token and network mode. Call it before Ray is imported."""
    for name in [name for name in os.environ if name.startswith(_SHARED_SETTINGS)]:
        del os.environ[name]
    os.environ.update(
        {name: value for name, value in raylet.env.items() if name.startswith(_SHARED_SETTINGS)}
    )


@contextlib.contextmanager
def connected(raylet: Raylet) -> Iterator[None]:
    if not answers(raylet.head):  # Ray would try for minutes.
        raise UserError(f"the head at {raylet.head} does not answer; `ray up` brings it back")
    adopt_settings(raylet)
    import ray

    # The embedded cluster's own home is a stand-in, without the model cache.
    env = {"HOME": str(Path.home())} if raylet.serving_port else {}
    try:
        node.join(raylet.head, raylet.address, env)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"cannot join the cluster at {raylet.head}: {cause}") from None
    logging.getLogger("ray.serve").disabled = True
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def alone(raylet: Raylet) -> Iterator[None]:
    """A lock on the cluster. Two updates at once would each see the other as a failure, and undo it."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0specfleet-deploy {raylet.head}")
        except OSError:
            raise UserError("another `deploy` or `drain` is changing this cluster; wait for it") from None
        yield
