"""Device masks. Ray sets one for each replica, and any other makes replicas share a GPU or find none."""

import re
from collections.abc import Iterator, Mapping

from configs.checks.setup import SPECULATION, Finding, Key, Setup

HIP, CUDA, ROCR = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
MASKS = (HIP, CUDA, ROCR, "GPU_DEVICE_ORDINAL")

_STOPS_RAY_MASKING = re.compile(r"RAY_EXPERIMENTAL_NOSET_\w+_VISIBLE_DEVICES")


def in_file(setup: Setup) -> Iterator[Finding]:
    model = setup.model
    if not model.on_cpu:
        yield from _in_env(("env",), model.env)
    pool = model.speculation and model.speculation.pool
    if pool and (pool.accelerator or model.accelerator) != "cpu":
        yield from _in_env((*SPECULATION, "pool", "env"), pool.env)


def _in_env(key: Key, env: Mapping[str, str]) -> Iterator[Finding]:
    for name in env:
        if name in MASKS or _STOPS_RAY_MASKING.fullmatch(name):
            text = "Ray gives each replica GPUs of its own, and with this two could share one; remove it"
            yield Finding((*key, name), text)


def on_host(env: Mapping[str, str], is_amd: bool) -> Iterator[str]:
    """Problems with the masks that Ray starts under. The mask that Ray itself uses may hide GPUs."""
    own = HIP if is_amd else CUDA
    for name in MASKS if is_amd else (ROCR,):
        if name != own and (env.get(name) or (name == ROCR and name in env)):
            yield f"{name}={env[name]} conflicts with the {own} that Ray gives each replica; set only {own}"
    devices = [device.strip() for device in env.get(own, "").split(",")]
    if len(set(devices)) < len(devices):
        yield f"{own}={env[own]} names a GPU twice, so two replicas would share it; name each once"
