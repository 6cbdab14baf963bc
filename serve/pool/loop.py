"""A pool replica's main loop: receive the targets' queries, then send a reply or run one pass."""

import gc
import time
from collections.abc import Callable, Hashable

from serve.link import wire
from serve.link.server import Peer, PoolServer
from serve.pool.batcher import Batcher
from serve.protocol.drafts import DrafterCapacity, Guess, Pass
from serve.protocol.reports import PoolLoad

REPORT_PERIOD_S = 0.5


def serve_targets(
    capacity: DrafterCapacity,
    run: Callable[[Pass], list[Guess]],
    host: str,
    pool: str,
    secret: bytes,
    report: Callable[[PoolLoad], None],
) -> None:
    """Runs until `report` raises. The first report tells the caller which port was chosen."""
    server = PoolServer(host, pool, secret, wire.DrafterInfo(capacity.reach, capacity.state_bytes))

    def send_reply(peer: Hashable, reply: wire.DraftReply) -> None:
        assert isinstance(peer, Peer)
        server.send(peer, reply)

    batcher, busy, report_at = Batcher(capacity, run, send_reply), False, 0.0
    gc.freeze()  # A full collection of all that was imported would make targets miss their deadlines.
    try:
        while True:
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + REPORT_PERIOD_S
                report(_load(host, server, batcher))
            for peer, query in server.poll(0 if busy else REPORT_PERIOD_S):
                if query is None:
                    batcher.remove_target(peer)
                    continue
                try:
                    batcher.add_query(peer, query)
                except wire.LinkError as error:
                    batcher.remove_target(peer)
                    server.refuse(peer, str(error))
            busy = batcher.step()
    finally:
        server.close()


def _load(host: str, server: PoolServer, batcher: Batcher) -> PoolLoad:
    return PoolLoad(
        host=host,
        port=server.port,
        targets=len(server.targets),
        requests=batcher.requests,
        kv_use=batcher.kv_use,
        passes=batcher.passes,
        answering_s=batcher.answering_s,
        preparing_s=batcher.preparing_s,
    )
