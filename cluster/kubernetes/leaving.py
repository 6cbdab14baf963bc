"""A worker pod's `preStop` hook: have Serve move its replicas, and return when they have gone."""

import sys
import time

from cluster.deploy.connection import answers, raylets
from serve.ray import gcs

POLL_S = 1


def leave(seconds: float) -> None:
    """A draining raylet ends once it is empty. Without a head nothing can move, so nothing is awaited."""
    for raylet in raylets():
        if answers(raylet.head):
            gcs.connect(raylet.head)
            gcs.drain_node(raylet.node_id, deadline_ms=int((time.time() + seconds) * 1000))
        while raylets() and answers(raylet.head):
            time.sleep(POLL_S)


if __name__ == "__main__":
    leave(float(sys.argv[1]))
