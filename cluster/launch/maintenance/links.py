"""Whether hosts reach each other on a port chosen at random, as replicas and pools must. It runs on each."""

import contextlib
import socket
import statistics
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

ROUND_TRIPS = 21
TIMEOUT_S = 3


def open_echo(address: str) -> int:
    """Returns the port, which stays open until this process ends."""
    server = socket.create_server((address, 0), backlog=1024)

    def accept() -> None:
        while True:
            threading.Thread(target=_echo, args=[server.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(server.getsockname()[1])


def _echo(connection: socket.socket) -> None:
    connection.settimeout(TIMEOUT_S)
    with connection, contextlib.suppress(OSError):
        for _ in range(ROUND_TRIPS):
            connection.sendall(connection.recv(1))


def round_trips_ms(ports: Mapping[str, int]) -> dict[str, float | None]:
    """The median to each address, or None if it cannot be reached."""
    with ThreadPoolExecutor(32) as threads:
        return dict(zip(ports, threads.map(_round_trip_ms, ports.items()), strict=True))


def _round_trip_ms(peer: tuple[str, int]) -> float | None:
    times = []
    try:
        with socket.create_connection(peer, TIMEOUT_S) as connection:
            for _ in range(ROUND_TRIPS):
                began = time.perf_counter()
                connection.sendall(b".")
                if not connection.recv(1):
                    return None
                times.append(time.perf_counter() - began)
    except OSError:
        return None
    return round(1000 * statistics.median(times), 3)
