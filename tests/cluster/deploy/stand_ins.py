"""Deploys a fleet's models and pools with their real placement, but without engines. Prints where they are.

python -m tests.cluster.deploy.stand_ins FLEET ADDRESS
"""

import json
import sys

from cluster.deploy import connection


class StandIn:
    def gpus(self):
        import ray

        return ray.util.get_node_ip_address(), [int(gpu) for gpu in ray.get_gpu_ids()]


def main(source):
    from ray import serve

    from cluster.deploy import rollout, running
    from cluster.deploy.wanted import engines_of
    from configs.load.loading import load_fleet
    from serve.ray import controller, placement

    serve.start(**controller.serve_settings())
    engines = engines_of(load_fleet(source).fleet.models)
    targets = []
    for engine in engines:
        deployment = serve.deployment(
            StandIn,
            name="pool" if engine.is_pool else "target",
            num_replicas=engine.least,
            ray_actor_options=placement.actor_options(engine.model),
            graceful_shutdown_wait_loop_s=0.1,
        ).options(version="1", _internal=True)
        targets.append(serve.RunTarget(deployment.bind(), engine.application, route_prefix=None))
    rollout.submit(targets)
    rollout.wait("Placing", {engine.application: engine.least for engine in engines}, timeout_s=120)
    places = {}
    for engine in engines:
        deployment = running.deployed()[engine.application].deployment
        handle = serve.get_deployment_handle(deployment, engine.application)
        places[engine.name if not engine.is_pool else "pool"] = handle.broadcast("gpus").results()
    print(json.dumps(places))


if __name__ == "__main__":
    with connection.connected(connection.find(sys.argv[2])):
        main(sys.argv[1])
