"""Keeps an engine's start-up profile on disk, for the next one with the same model, options and hardware."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
import vllm
from vllm import envs
from vllm.platforms import current_platform

from autoscale.speculation import Step


class ProfileCache:
    def __init__(self, options: Mapping[str, object], budget_s: float) -> None:
        """It lies beside vLLM's compile cache, and holds only sizes and times."""
        host = (
            re.findall("model name.*", Path("/proc/cpuinfo").read_text())[:1],
            os.environ.get("OMP_NUM_THREADS"),
        )
        identity = [
            options,
            budget_s,
            envs.compile_factors(),
            vllm.__version__,
            current_platform.get_device_name(),
            host,
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
        self.path = Path(envs.VLLM_CACHE_ROOT, "specfleet_profiles", f"{digest[:32]}.json")

    def read(self) -> list[Step]:
        """Empty if there is none, or if it cannot be read."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=list[Step])
        except (OSError, msgspec.DecodeError):
            return []

    def write(self, steps: list[Step]) -> None:
        with contextlib.suppress(OSError):  # A read-only or full disk only means measuring again.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(msgspec.json.encode(steps))
