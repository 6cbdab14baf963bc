"""Prints all that Ray and Serve show of a running fleet, and what Serve saves, as a JSON object of texts.

python -m tests.cluster.deploy.inspection PORT
"""

import json
import sys

from cluster.deploy import connection


def shown(raylet):
    import ray
    from ray.experimental import internal_kv
    from ray.serve.context import _get_global_client

    keys = internal_kv._internal_kv_list("", namespace="serve")
    state = ray._private.state.state._connect_and_get_accessor()
    logs = [path for path in raylet.logs.rglob("*") if path.is_file()]
    return {
        "details": repr(_get_global_client().get_serve_details()),
        "checkpoint": repr([internal_kv._internal_kv_get(key, namespace="serve") for key in keys]),
        "actors": repr(state.get_actor_table(None, None)),
        "logs": "\n".join(path.read_text(errors="replace") for path in logs),
    }


if __name__ == "__main__":
    found = connection.find(port=int(sys.argv[1]))
    with connection.connected(found):
        print(json.dumps(shown(found)))
