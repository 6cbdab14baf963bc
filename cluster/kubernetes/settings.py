"""What the operator chooses, and the names that the manifests share."""

import re
from dataclasses import dataclass
from typing import Any

from configs.errors import UserError

Manifest = dict[str, Any]

PORT, PORT_NAME = 8000, "serve"
KEYS_ENTRY, REDIS_PASSWORD = "keys.yaml", "REDIS_PASSWORD"
KEYS_FOLDER, USAGE_FOLDER = "/run/specfleet/keys", "/run/specfleet/usage"

_LONGEST_NAME = 32  # KubeRay adds to it, and a label holds 63 characters.


@dataclass(frozen=True)
class Settings:
    image: str
    name: str
    """Of the RayService, and of the Secret that the operator makes."""
    namespace: str
    gateway_pods: int
    gpu_resource: str
    volume: str | None
    """A claim that exists already."""
    volume_size: str
    storage_class: str | None
    redis: str | None
    allow_anonymous: bool
    allowed_origins: tuple[str, ...]
    monitoring: bool
    restart: str

    def __post_init__(self) -> None:
        label, domain = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
        formats = {
            "image": (r"\w[\w./:@-]*", "registry.example.com/specfleet:1"),
            "name": (rf"(?=[a-z].{{0,{_LONGEST_NAME - 1}}}$){label}", "specfleet"),
            "namespace": (label, "llm"),
            "gpu_resource": (rf"{domain}/[\w.-]+", "amd.com/gpu"),
            "volume": (domain, "weights"),
            "volume_size": (r"[1-9]\d{0,5}[MGT]i?", "2Ti"),
            "storage_class": (domain, "nfs"),
            "redis": (r"(rediss?://)?[\w.-]+:\d{1,5}", "redis:6379"),
        }
        problems = [
            f"--{field.replace('_', '-')} {value!r:.80} is not valid; write it like {example}"
            for field, (pattern, example) in formats.items()
            if (value := getattr(self, field)) is not None and not re.fullmatch(pattern, value, re.ASCII)
        ]
        if problems:
            raise UserError(*problems)

    @property
    def claim(self) -> str:
        return self.volume or f"{self.name}-weights"

    @property
    def service(self) -> str:
        """As KubeRay names it."""
        return f"{self.name}-serve-svc"

    @property
    def labels(self) -> dict[str, str]:
        return {"specfleet-fleet": self.name}

    def manifest(self, api: str, kind: str, name: str, spec: Manifest) -> Manifest:
        metadata = {"name": name, "namespace": self.namespace, "labels": self.labels}
        return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}
