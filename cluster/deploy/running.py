"""The fleet that runs, as Serve's controller sees it. Other applications on the cluster are left out."""

from dataclasses import dataclass
from typing import Any

from cluster.deploy.fit import Need
from configs.schema.fleet import RAY_ACCELERATOR_TYPES
from serve.gateway import GATEWAY_APPLICATION

GATEWAY = GATEWAY_APPLICATION


@dataclass(frozen=True)
class Replica:
    id: str
    state: str
    node_id: str
    """Empty while it waits for a host."""
    worker_id: str
    is_current: bool


@dataclass(frozen=True)
class Deployed:
    """One application, which has one deployment."""

    name: str
    deployment: str
    status: str
    message: str
    need: Need
    wanted: int
    replicas: list[Replica]
    dead: list[Replica]
    is_updating: bool = False
    """Serve has begun on the last change, and has not finished."""

    @property
    def has_failed(self) -> bool:
        """One that starts from zero replicas is only called unhealthy."""
        return self.status == "DEPLOY_FAILED" or (
            self.status == "UNHEALTHY" and "failed to start" in self.message
        )

    @property
    def running(self) -> int:
        return sum(each.state in ("RUNNING", "UPDATING", "PENDING_MIGRATION") for each in self.replicas)

    @property
    def placed(self) -> list[Replica]:
        return [each for each in self.replicas if each.node_id and each.state != "STOPPING"]

    def on(self, node_id: str) -> list[Replica]:
        return [each for each in self.replicas if each.node_id == node_id]


def deployed() -> dict[str, Deployed]:
    client = _client()
    found = {}
    for name, application in client.get_serve_details()["applications"].items() if client else ():
        for deployment, details in application["deployments"].items():
            if (name.partition("-")[0], deployment.lower()) in _OURS:
                found[name] = _deployed(name, deployment, application, details)
    return found


def as_it_is(each: Deployed) -> Any:
    """A `RunTarget` that would bring back this very version, with its options and secrets."""
    from ray import serve

    info, _ = _client().get_deployment_info(each.deployment, each.name)
    deployment = serve.Deployment(
        each.deployment, info.deployment_config, info.replica_config, info.version, _internal=True
    )
    return serve.RunTarget(serve.Application(deployment), each.name, route_prefix=None)


_OURS = {("model", "target"), ("pool", "pool"), (GATEWAY, GATEWAY)}


def _client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)


def _deployed(name: str, deployment: str, application: dict[str, Any], details: dict[str, Any]) -> Deployed:
    def replica(entry: dict[str, Any]) -> Replica:
        place = entry.get("node_id") or "", entry.get("worker_id") or ""
        return Replica(
            entry["replica_id"], entry["state"], *place, entry.get("version") == details["target_version"]
        )

    resources = details["required_resources"]
    gpus = int(resources.get("GPU", 0))
    kinds = [
        kind
        for kind, ray_name in RAY_ACCELERATOR_TYPES.items()
        if f"accelerator_type:{ray_name}" in resources
    ]
    return Deployed(
        name,
        deployment,
        str(getattr(application["status"], "value", application["status"])),
        f"{application['message']}\n{details['message']}".strip(),
        Need(name, kinds[0] if kinds else "gpu" if gpus else "cpu", gpus, is_pool=name.startswith("pool")),
        details["target_num_replicas"],
        list(map(replica, details["replicas"])),
        list(map(replica, details.get("recent_dead_replicas", ()))),
        details["status"] == "UPDATING",
    )
