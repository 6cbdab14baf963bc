"""A pool replica's one loop: hear the targets, then make a pass."""

import gc
import time
from collections.abc import Callable, Hashable

from serve.link import wire
from serve.link.listener import Listener, Peer
from serve.pool.batcher import Batcher, Capacity, Pass
from serve.protocol.drafts import Guess
from serve.protocol.reports import PoolLoad

REPORT_PERIOD_S = 0.5


def serve_targets(
    capacity: Capacity,
    run: Callable[[Pass], list[Guess]],
    host: str,
    pool: str,
    secret: bytes,
    report: Callable[[PoolLoad], None],
) -> None:
    """Until `report` raises. Its first call tells the port."""
    listener = Listener(host, pool, secret, wire.Welcome(capacity.reach, capacity.state_bytes))

    def answer(peer: Hashable, message: wire.Answer) -> None:
        assert isinstance(peer, Peer)
        listener.send(peer, message)

    batcher, busy, report_at = Batcher(capacity, run, answer), False, 0.0
    gc.freeze()  # A full collection of all that was imported would make targets miss their deadlines.
    try:
        while True:
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + REPORT_PERIOD_S
                times = batcher.answering_s, batcher.preparing_s
                load = len(listener.targets), batcher.requests, batcher.kv_use, batcher.passes
                report(PoolLoad(host, listener.port, *load, *times))
            for peer, ask in listener.poll(0 if busy else REPORT_PERIOD_S):
                try:
                    batcher.take(peer, ask) if ask else batcher.leave(peer)
                except wire.LinkError as error:
                    batcher.leave(peer)
                    listener.refuse(peer, str(error))
            busy = batcher.work()
    finally:
        listener.close()
