"""A fleet's pods: Ray's head, the gateways, and one for each replica of a model or a pool.

Gateways have pods of their own, so that an engine's pod can leave without taking any client's connection.
"""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from cluster.common.checked_fleet import folders_of, learning_folders_of
from cluster.deploy import references
from cluster.deploy.wanted import WantedEngine, engines_of
from cluster.kubernetes import leaving
from cluster.kubernetes.settings import (
    KEYS_ENTRY,
    KEYS_FOLDER,
    PORT,
    PORT_NAME,
    USAGE_FOLDER,
    Manifest,
    Settings,
)
from configs.models.memory import GIB, cpu_bytes
from configs.schema.fleet import RAY_ACCELERATOR_TYPES, Fleet
from serve.applications import DRAIN_S
from serve.protocol.endpoint import API_KEY_VARIABLE, GATEWAY_APPLICATION, METRICS_KEY_VARIABLE, PROBE_ROUTE
from serve.ray import environment, node
from serve.ray.placement import DRAFTERS, ROLE_LABEL, pod_resource

REPLACEMENT_S = 600
"""How long a pod that is being deleted goes on serving, if its replacement is not ready sooner."""
CORES_PER_GPU, GIB_PER_GPU = 8, 32
GATEWAY_LABELS = {"specfleet-part": "gateways"}

_DEVICE_LABEL = "amd.com/gpu.device-id"
_ENV = environment.NO_USAGE_STATS | environment.NORMAL_PRIORITY | environment.LOCAL_COLLECTIVES
_SMALL_OBJECT_STORE = {"object-store-memory": str(256 << 20)}  # Ray would take 30% of the memory.
_RAYLET_PROBE = {"httpGet": {"path": "/api/healthz", "port": 52365}, "timeoutSeconds": 5}


class Size(NamedTuple):
    least: int
    most: int
    leaving_s: int
    """How long a pod may take to empty once it is deleted."""


class Pods:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet, self._settings, self._engines = fleet, settings, engines_of(fleet.models)
        gpus = sum(engine.model.gpus * engine.most for engine in self._engines)
        # One for each GPU. While one restarts, its pod needs another.
        self.gateways_each = max(2, min(math.ceil(gpus / settings.gateway_pods), 8))

    def head(self) -> Manifest:
        """It has no `serve` port, so KubeRay takes the Service's ports as the manifest gives them."""
        ports = [{"name": "gcs-server", "containerPort": 6379}, {"name": "dashboard", "containerPort": 8265}]
        container = self._container(2, 8, ports=ports, volumeMounts=self._model_mounts())
        pod = {"containers": [container], "volumes": [self._weights()], "enableServiceLinks": False}
        staying = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
        return {
            "rayStartParams": dict(_SMALL_OBJECT_STORE),
            "template": {"metadata": {"labels": self._settings.labels, "annotations": staying}, "spec": pod},
        }

    def workers(self) -> list[Manifest]:
        return [self._gateways(), *(self._engine(each, n) for n, each in enumerate(self._engines, 1))]

    def _gateways(self) -> Manifest:
        settings, each = self._settings, self.gateways_each
        container = self._container(
            each,
            2 + each,
            ports=[{"name": PORT_NAME, "containerPort": PORT}],
            readinessProbe={"httpGet": {"path": PROBE_ROUTE, "port": PORT_NAME}, "periodSeconds": 2},
            volumeMounts=[
                *self._model_mounts(),  # Serve may build an application on any pod.
                {"name": "weights", "mountPath": USAGE_FOLDER, "subPath": f"specfleet/{settings.name}/usage"},
                {"name": "keys", "mountPath": KEYS_FOLDER, "readOnly": True},
            ],
        )
        container["env"] += self._from_secret([API_KEY_VARIABLE, METRICS_KEY_VARIABLE], optional=True)
        keys = {
            "secretName": settings.name,
            "optional": True,
            "items": [{"key": KEYS_ENTRY, "path": KEYS_ENTRY}],
        }
        apart = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": settings.labels | GATEWAY_LABELS},
        }
        pod = {
            "volumes": [self._weights(), {"name": "keys", "secret": keys}],
            "topologySpreadConstraints": [apart],
        }
        # No spare pod: a restarting gateway would move there, and be alone in it.
        size = Size(settings.gateway_pods, settings.gateway_pods, DRAIN_S)
        group = self._group("gateways", size, container, pod, GATEWAY_LABELS)
        return group | {"resources": {pod_resource(GATEWAY_APPLICATION): str(each)}}

    def _engine(self, engine: WantedEngine, number: int) -> Manifest:
        model, resources = engine.model, {pod_resource(engine.application): "1"}
        pod: Manifest = {"volumes": [self._weights()]}
        cores, gib = (
            (2 * model.tensor_parallel, 1 + math.ceil(cpu_bytes(model) / GIB))
            if model.on_cpu
            else (CORES_PER_GPU * model.gpus, GIB_PER_GPU * model.gpus)
        )
        container = self._container(
            cores, gib, readinessProbe=_RAYLET_PROBE, volumeMounts=self._model_mounts()
        )
        if model.gpus:
            container["resources"]["limits"] = {self._settings.gpu_resource: model.gpus}
            pod["tolerations"] = [{"key": self._settings.gpu_resource, "operator": "Exists"}]
        if kind := RAY_ACCELERATOR_TYPES.get(model.accelerator or ""):
            resources[f"accelerator_type:{kind}"] = "1"  # Ray's autoscaler must know it before a pod runs.
            pod["affinity"] = _avoiding_other_gpus(model.accelerator)
        word = "pool" if engine.is_pool else re.sub("[^a-z0-9]", "", engine.name.lower())[:12]
        name = f"{word or 'model'}-{number}"
        # Every pod's replacement may start before it leaves.
        size = Size(0 if engine.scales_to_zero else engine.least, 2 * engine.most, REPLACEMENT_S + DRAIN_S)
        group = self._group(name, size, container, pod, {}) | {"resources": resources}
        return group | ({"labels": {ROLE_LABEL: DRAFTERS}} if engine.is_pool else {})

    def _group(
        self, name: str, size: Size, container: Manifest, pod: Manifest, labels: dict[str, str]
    ) -> Manifest:
        draining = ["python3", "-m", leaving.__name__, str(size.leaving_s)]
        spec = {
            "containers": [container | {"lifecycle": {"preStop": {"exec": {"command": draining}}}}],
            "terminationGracePeriodSeconds": size.leaving_s + 30,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # A Service named `vllm` would set VLLM_PORT.
            **pod,
        }
        # KubeRay ignores a change to a group's bounds, unless its template changes too.
        notes = {
            "specfleet-pods": f"{size.least} to {size.most}",
            "specfleet-restart": self._settings.restart,
        }
        return {
            "groupName": name,
            "replicas": size.least,
            "minReplicas": size.least,
            "maxReplicas": size.most,
            "rayStartParams": dict(_SMALL_OBJECT_STORE),
            "template": {
                "metadata": {"labels": self._settings.labels | labels, "annotations": notes},
                "spec": spec,
            },
        }

    def _container(self, cores: int, gib: int, **more: Any) -> Manifest:
        env = [{"name": name, "value": value} for name, value in _ENV.items()]
        env += self._from_secret(["HF_TOKEN"], optional=True)
        env += self._from_secret(references.written(self._fleet.models)[1], optional=False)
        requests = {"cpu": cores, "memory": f"{gib}Gi"}
        return {
            "name": "ray",
            "image": self._settings.image,
            "env": env,
            "resources": {"requests": requests},
            **more,
        }

    def _from_secret(self, names: Iterable[str], optional: bool) -> list[Any]:
        secret = {"name": self._settings.name, "optional": optional}
        return [{"name": name, "valueFrom": {"secretKeyRef": {"key": name, **secret}}} for name in names]

    def _weights(self) -> Manifest:
        return {"name": "weights", "persistentVolumeClaim": {"claimName": self._settings.claim}}

    def _model_mounts(self) -> list[Manifest]:
        """The cache holds downloads and compiled kernels. A folder `/a/b` is the volume's `a/b`."""
        writable = learning_folders_of(self._fleet)
        folders = [
            {
                "name": "weights",
                "mountPath": path,
                "subPath": path.lstrip("/"),
                "readOnly": path not in writable,
            }
            for path in sorted({*folders_of(self._fleet), *writable})
        ]
        return [{"name": "weights", "mountPath": "/root/.cache", "subPath": "specfleet/cache"}, *folders]


def _avoiding_other_gpus(accelerator: str | None) -> Manifest:
    """By the label of AMD's node labeller. Without it any node will do, where `In` would allow none."""
    others = [device for device, kind in node.GPU_TYPES.items() if kind != accelerator]
    term = {"matchExpressions": [{"key": _DEVICE_LABEL, "operator": "NotIn", "values": others}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
