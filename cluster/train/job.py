"""A run on Ray. Each stage is a task, which holds only the devices that it needs, and only while it runs."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from cluster.train.run import Folder, StageProgress, read_if_there, write
from cluster.train.stage import ANSWER, FIT
from configs.errors import UserError
from configs.schema.fleet import RAY_ACCELERATOR_TYPES, Model
from serve.engine.options import engine_environment

POLL_S = 0.5
RETRIES = 3
LOOK_TIMEOUT_S = 120


def run_stages(model: Model, folder: Folder, tick: Callable[[], None], needs_answers: bool = True) -> None:
    """Ray must be connected. It runs a stage again if its node is lost, and the stage resumes."""
    import ray

    stages = {ANSWER: model.gpus} if needs_answers and not folder.answers.exists() else {}
    for stage, gpus in (stages | {FIT: min(1, model.gpus)}).items():
        write(
            folder.progress, StageProgress(f"Waiting for {gpus} free GPU(s)" if gpus else "Waiting for Ray")
        )
        place = {"num_cpus": 0, "num_gpus": gpus, **_on(_nodes_for(model, gpus, folder))}
        task = ray.remote(_run_stage).options(**place, max_retries=RETRIES).remote(stage, model, folder)
        while not ray.wait([task], timeout=POLL_S)[0]:
            tick()
        try:
            problems = ray.get(task)
        except ray.exceptions.RayError as error:
            problems = [f"Ray could not run the stage `{stage}`: {str(error).strip().splitlines()[-1]}"]
        if problems:
            raise UserError(*problems)


def _nodes_for(model: Model, gpus: int, folder: Folder) -> list[str]:
    """The nodes that have the GPUs, free or not, and can see the folder. Without any, Ray would hang."""
    import ray

    kind = RAY_ACCELERATOR_TYPES.get(model.accelerator or "")
    able = [
        node["NodeID"]
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU", 0) >= gpus
        if not kind or f"accelerator_type:{kind}" in node["Resources"]
    ]
    if not able:
        raise UserError(f"{model.name} needs {gpus} GPU(s) of the kind {model.accelerator}; no node has them")
    here = ray.get_runtime_context().get_node_id()
    look = ray.remote(lambda *paths: all(map(os.path.exists, paths)))
    looks = {
        node: look.options(num_cpus=0, **_on([node])).remote(folder.root, folder.plan)
        for node in able
        if node != here
    }
    seeing = [here] if here in able else []
    if looks:
        ray.wait(list(looks.values()), num_returns=len(looks), timeout=LOOK_TIMEOUT_S)
    for node, answer in looks.items():
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(answer, timeout=0):
                seeing.append(node)
    if not seeing:
        raise UserError(
            f"no node with the GPUs can see {folder.root}; run this on one, or share {folder.root.parent}"
        )
    return seeing


def _on(nodes: list[str]) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}}


def _run_stage(stage: str, model: Model, folder: Folder) -> list[str]:
    """What went wrong, if anything."""
    env = os.environ | engine_environment(model) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    folder.failure.unlink(missing_ok=True)
    write(folder.progress, StageProgress("Starting"))
    with folder.log.open("ab") as log:
        command = [sys.executable, "-m", "cluster.train.stage", stage, str(folder.root)]
        status = subprocess.call(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    if status == 0:
        return []
    cause = "was killed, perhaps for lack of memory" if status < 0 else "failed, perhaps for lack of disk"
    return read_if_there(folder.failure, list[str]) or [f"the stage `{stage}` {cause} (log: {folder.log})"]
