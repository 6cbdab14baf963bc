"""Stages and plain vLLM engines in one process, because importing them takes longer than running them.

python -m tests.cluster.train.drive PLACE V1|V2
"""

import contextlib
import functools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from cluster.train import stage
from cluster.train.driver import resuming, training
from cluster.train.driver.planning import Choices
from cluster.train.run import Folder, TrainingPlan, read
from cluster.train.subject import Subject
from configs.schema.fleet import Speculation
from serve.engine.options import speculative_config
from tests.cluster.train.tiny import ENGINE, SIZES

STEPS = 12
PROMPT = list(range(40, 60))


@contextlib.contextmanager
def claimed(place, name, **changes):
    choices = Choices(**SIZES | {"steps": STEPS} | changes)
    subject = Subject.load(str(place / "fleet.yaml"), None)
    run = training.prepare(subject, [str(place / "sums.jsonl")], place / name, choices)
    with resuming.claimed(run.folder, run.plan, run.prompts, run.seen, run.donor):
        yield run.folder


def answer(place):
    with claimed(place, "eagle3", method="eagle3") as folder:
        stage.run(stage.ANSWER, folder)
    cleanup_dist_env_and_memory()


def fit(place, name, **changes):
    with claimed(place, name, reuse=place / "eagle3", **changes) as folder:
        stage.run(stage.FIT, folder)


def kill_while_fitting(place, name, **changes):
    """With SIGKILL, in the middle of its run."""
    from cluster.train import fitting  # The run on V2 is spared this import.

    def report(progress):
        if progress.done == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with claimed(place, name, reuse=place / "eagle3", **changes) as folder:
        plan = read(folder.plan, TrainingPlan)
        trainer = multiprocessing.get_context("fork").Process(target=fitting.fit, args=(plan, folder, report))
        trainer.start()
        trainer.join()
    assert trainer.exitcode == -signal.SIGKILL


def answer_again(place):
    """A copy of the first run, as a kill would have left it with two answers to go."""
    folder = Folder(place / "answered-again")
    shutil.copytree(Folder(place / "eagle3").private, folder.private)
    for path in (folder.answers, *sorted(folder.samples.iterdir(), key=lambda path: path.stat().st_size)[:2]):
        path.unlink()
    stage.run(stage.ANSWER, folder)
    cleanup_dist_env_and_memory()


def generate(place, method):
    config = speculative_config(Speculation(method=method, drafter=str(place / method)), 3)
    options = ENGINE | {"kv_cache_memory_bytes": 2**23, "enforce_eager": True, "disable_log_stats": False}
    llm = LLM(str(place / "target"), speculative_config=config, distributed_executor_backend="uni", **options)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, max_tokens=6))
    drafted = sum(
        each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_draft_tokens"
    )
    found = {"prompt": PROMPT, "output": list(result.outputs[0].token_ids), "drafted": drafted}
    (place / f"{method}.json").write_text(json.dumps(found))
    llm.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


if __name__ == "__main__":
    place, runner = Path(sys.argv[1]), sys.argv[2]
    registry._run_in_subprocess = lambda inspect: inspect()  # A process for each architecture takes 10 s.
    # It fails when it runs twice in a process.
    current_platform.register_triton_kernel_overrides = functools.cache(
        current_platform.register_triton_kernel_overrides
    )
    if runner == "V1":
        answer(place)
        kill_while_fitting(place, "killed", method="eagle3")
        fit(place, "killed", method="eagle3")
        fit(place, "eagle3", method="eagle3")
        fit(place, "peagle", method="peagle")
        fit(place, "dflash", method="dflash", layers=2)
        fit(place, "dspark", method="dspark", layers=2)
        fit(place, "untrained", method="eagle3", steps=0)
        fit(place, "tuned", parent=str(place / "eagle3"), vocabulary=None, lr=None, steps=2)
        fit(place, "tuned-block", parent=str(place / "dspark"), vocabulary=None, depth=None, lr=None, steps=2)
        for method in ("eagle3", "peagle", "dflash"):
            generate(place, method)
    else:
        answer_again(place)
        generate(place, "dspark")
    os._exit(0)
