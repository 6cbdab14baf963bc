"""Runs a pool's engine and main loop in their own process, where Ray's threads cannot delay them."""

import logging
import multiprocessing
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection

from serve.pool.loop import serve_targets
from serve.protocol.reports import PoolLoad

PROCESS_NAME = "DrafterPool"
FROZEN_S = 30.0


class PoolProcess:
    """The child inherits this process's environment, and exits when it can no longer report to it."""

    def __init__(self, options: Mapping[str, object], host: str, pool: str, secret: bytes) -> None:
        context = multiprocessing.get_context("spawn")
        self._reports, theirs = context.Pipe(duplex=False)
        self._process = context.Process(
            target=_main, args=(options, host, pool, secret, theirs), name=PROCESS_NAME
        )
        self._process.start()
        theirs.close()
        try:
            first = self._reports.recv()
        except EOFError:
            first = "its process was killed, perhaps for lack of memory"
        if isinstance(first, str):
            self.stop()
            raise RuntimeError(first)
        self.load: PoolLoad = first
        self._reported_at = time.monotonic()
        threading.Thread(target=self._receive_reports, name="pool-reports", daemon=True).start()

    def check_health(self) -> None:
        if not self._process.is_alive():
            raise RuntimeError("the drafter's process has ended")
        if time.monotonic() > self._reported_at + FROZEN_S:
            raise RuntimeError(f"the drafter has made no progress for {FROZEN_S:g} s")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive_reports(self) -> None:
        try:
            while True:
                self.load, self._reported_at = self._reports.recv(), time.monotonic()
        except (EOFError, OSError):
            return


def _main(options: Mapping[str, object], host: str, pool: str, secret: bytes, reports: Connection) -> None:
    logging.basicConfig(format=f"({PROCESS_NAME}) %(levelname)s %(message)s")
    try:
        from serve.engine.pool.engine import PoolEngine  # vLLM reads its environment on import.

        engine = PoolEngine(options, PROCESS_NAME)
    except Exception as error:
        reports.send(f"{type(error).__name__}: {error}")
        raise
    try:
        serve_targets(engine.capacity, engine.run, host, pool, secret, reports.send)
    finally:
        engine.shutdown()
