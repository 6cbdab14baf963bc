"""The fleet that runs, as Serve's controller sees it. Other applications on the cluster are left out."""

from dataclasses import dataclass
from typing import Any

from cluster.deploy.fit import Need
from configs.schema.fleet import RAY_ACCELERATOR_TYPES
from serve.protocol.endpoint import GATEWAY_APPLICATION
from serve.ray import deployments

_SERVING_STATES = ("RUNNING", "UPDATING", "PENDING_MIGRATION")
# The first word of the application's name, and the deployment's name.
_OURS = {("model", "target"), ("pool", "pool"), (GATEWAY_APPLICATION, "gateway")}


@dataclass(frozen=True)
class Replica:
    id: str
    state: str
    node_id: str
    """Empty while it waits for a host."""
    worker_id: str
    is_current: bool
    """It has the version that was last deployed."""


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
        """If a start from zero replicas fails, Serve only reports the application as unhealthy."""
        return self.status == "DEPLOY_FAILED" or (
            self.status == "UNHEALTHY" and "failed to start" in self.message
        )

    @property
    def running(self) -> int:
        return len([each for each in self.replicas if each.state in _SERVING_STATES])

    @property
    def placed(self) -> list[Replica]:
        return [each for each in self.replicas if each.node_id and each.state != "STOPPING"]

    def awaits_gpus(self) -> bool:
        return bool(self.need.gpus) and any(not each.node_id for each in self.replicas)

    def run_target(self) -> Any:
        """What Serve must be given to bring back this version, with its options."""
        return deployments.running_target(self.name, self.deployment)

    def on(self, node_id: str) -> list[Replica]:
        return [each for each in self.replicas if each.node_id == node_id]


def deployed() -> dict[str, Deployed]:
    found = {}
    for name, application in deployments.application_details().items():
        for deployment, details in application["deployments"].items():
            if (name.partition("-")[0], deployment.lower()) in _OURS:
                found[name] = _deployed(name, deployment, application, details)
    return found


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
