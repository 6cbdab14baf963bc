"""The RayService for a fleet, and the objects around it."""

from importlib import metadata

import yaml

from cluster.deploy import plain, references
from cluster.deploy.portable_yaml import portable_yaml
from cluster.kubernetes.pods import GATEWAY_LABELS, Pods
from cluster.kubernetes.settings import (
    KEYS_ENTRY,
    KEYS_FOLDER,
    PORT,
    PORT_NAME,
    REDIS_PASSWORD,
    USAGE_FOLDER,
    Manifest,
    Settings,
)
from cluster.monitoring import prometheus
from configs.schema.fleet import Fleet
from configs.schema.pool import pool_policy
from serve.applications import DRAIN_S
from serve.protocol.endpoint import API_KEY_VARIABLE, METRICS_KEY_VARIABLE, Listener

SCRAPE_INTERVAL = "15s"


def manifests(fleet: Fleet, settings: Settings) -> list[Manifest]:
    """They hold no secret."""
    return [
        *([] if settings.volume else [_claim(settings)]),
        _ray_service(fleet, settings),
        _disruption_budget(settings),
        *([_scraping(settings), _alerts(settings)] if settings.monitoring else []),
    ]


def secret_entries(fleet: Fleet, settings: Settings) -> dict[str, str]:
    """What the operator puts in the Secret."""
    keys = {f"{API_KEY_VARIABLE} or {KEYS_ENTRY}": "an API key, or a keys file"}
    return {
        **({} if settings.allow_anonymous else keys),
        **(
            {METRICS_KEY_VARIABLE: "a key of your choice, for Prometheus"}
            if _scrapes_with_key(settings)
            else {}
        ),
        **references.written(fleet.models)[1],
        "HF_TOKEN": "only for a gated or private model",
        **({REDIS_PASSWORD: "only if Redis has one"} if settings.redis else {}),
    }


def warnings(fleet: Fleet) -> list[str]:
    policies = [
        policy for model in fleet.models for policy in (model.autoscale, pool_policy(model)) if policy
    ]
    if len({policy.priority for policy in policies}) < 2:
        return []
    return ["Kubernetes decides which pods get GPUs, so a policy's `priority` has no effect"]


def _ray_service(fleet: Fleet, settings: Settings) -> Manifest:
    pods = Pods(fleet, settings)
    listener = Listener(
        "0.0.0.0",
        PORT,
        settings.gateway_pods * pods.gateways_each,
        allow_anonymous=settings.allow_anonymous,
        allowed_origins=settings.allowed_origins,
        usage_archive=USAGE_FOLDER,
        keys_file=f"{KEYS_FOLDER}/{KEYS_ENTRY}",
        in_pods=True,
    )
    cluster = {
        "rayVersion": metadata.version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": 60},
        **(_outliving_the_head(settings) if settings.redis else {}),
        "headGroupSpec": pods.head(),
        "workerGroupSpecs": pods.workers(),
    }
    spec = {
        "serveConfigV2": portable_yaml(plain.config(fleet.models, listener)),
        # The Service selects every worker. By naming the port, it reaches only those that have it.
        "serveService": {"spec": {"ports": [{"name": PORT_NAME, "port": PORT, "targetPort": PORT_NAME}]}},
        "excludeHeadPodFromServeSvc": True,
        "rayClusterDeletionDelaySeconds": DRAIN_S,
        "rayClusterConfig": cluster,
    }
    return settings.manifest("ray.io/v1", "RayService", settings.name, spec)


def _outliving_the_head(settings: Settings) -> Manifest:
    password = {"secretKeyRef": {"name": settings.name, "key": REDIS_PASSWORD, "optional": True}}
    return {
        "gcsFaultToleranceOptions": {"redisAddress": settings.redis, "redisPassword": {"valueFrom": password}}
    }


def _claim(settings: Settings) -> Manifest:
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": settings.volume_size}}}
    storage = {"storageClassName": settings.storage_class} if settings.storage_class else {}
    return settings.manifest("v1", "PersistentVolumeClaim", settings.claim, {**spec, **storage})


def _disruption_budget(settings: Settings) -> Manifest:
    gateways = {"matchLabels": settings.labels | GATEWAY_LABELS}
    spec = {"minAvailable": settings.gateway_pods - 1, "selector": gateways}
    return settings.manifest("policy/v1", "PodDisruptionBudget", f"{settings.name}-gateways", spec)


def _scrapes_with_key(settings: Settings) -> bool:
    return settings.monitoring and not settings.allow_anonymous


def _scraping(settings: Settings) -> Manifest:
    """The job that `specfleet dashboards` writes, for the Prometheus Operator."""
    key = {"type": "Bearer", "credentials": {"name": settings.name, "key": METRICS_KEY_VARIABLE}}
    access = {"authorization": key} if _scrapes_with_key(settings) else {}
    url = f"http://{settings.service}.{settings.namespace}.svc:{PORT}/metrics/targets"
    spec = {
        "jobName": prometheus.JOB,
        "scrapeInterval": SCRAPE_INTERVAL,
        **access,
        "httpSDConfigs": [{"url": url, "refreshInterval": SCRAPE_INTERVAL, **access}],
    }
    return settings.manifest("monitoring.coreos.com/v1alpha1", "ScrapeConfig", settings.name, spec)


def _alerts(settings: Settings) -> Manifest:
    rules = yaml.safe_load(prometheus.rules())
    lost = next(
        rule for group in rules["groups"] for rule in group["rules"] if rule["alert"] == "SpecfleetNodeLost"
    )
    # A pod's replacement has another address, so only their number tells of a loss.
    lost["expr"] = f'count(up{{job="{prometheus.JOB}"}} == 1) < {settings.gateway_pods}'
    lost["annotations"]["summary"] = "A gateway's pod does not answer, or has not been replaced."
    return settings.manifest("monitoring.coreos.com/v1", "PrometheusRule", settings.name, rules)
