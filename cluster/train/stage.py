"""One stage of a run, in a process of its own: `python -m cluster.train.stage answer|fit FOLDER`."""

import ctypes
import os
import signal
import sys
import time
import traceback
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from cluster.common.host import require_pinned_vllm
from cluster.train.run import Folder, StageProgress, TrainingPlan, read, write
from configs.errors import UserError
from configs.schema.methods import WHOLE_MODEL

ANSWER, FIT = "answer", "fit"
_PR_SET_PDEATHSIG = 1
_REPORT_PERIOD_S = 0.5
_PREDECESSOR_S = 60


def require_speculators() -> None:
    if not find_spec("speculators"):
        raise UserError("training needs the `train` extra; run `make install-train`, or see docs/train.md")


def run(stage: str, folder: Folder) -> None:
    reported, activity = 0.0, ""

    def report(progress: StageProgress) -> None:
        nonlocal reported, activity
        now = time.monotonic()
        if (
            progress.activity != activity
            or progress.done == progress.total
            or now > reported + _REPORT_PERIOD_S
        ):
            write(folder.progress, progress)
            reported, activity = now, progress.activity

    plan = read(folder.plan, TrainingPlan)
    if plan.held_out:
        _give_way()
    if plan.recipe.method == WHOLE_MODEL:
        from cluster.train.draft_model import tune

        return tune(plan, folder, report)
    require_speculators()
    if stage == ANSWER:
        require_pinned_vllm()
        from cluster.train.answering import answer

        answer(plan, folder, report)
    else:
        from cluster.train.fitting import fit

        fit(plan, folder, report)


def _give_way() -> None:
    """A round of learning runs beside a service. It gets only idle cores, and is the first to be killed."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    Path("/proc/self/oom_score_adj").write_text("1000")


def main(stage: str, folder: Folder) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # It must not outlive Ray's task.
    try:
        with FileLock(folder.work / "stage.lock", timeout=_PREDECESSOR_S):
            run(stage, folder)
    except Timeout:
        write(folder.failure, [f"another run is still at work in {folder.root}; let it end, or stop its job"])
    except UserError as error:
        write(folder.failure, error.problems)
    except Exception as error:
        traceback.print_exc()
        cause = str(error).strip().partition("\n")[0]
        write(folder.failure, [f"{type(error).__name__}: {cause:.600} (log: {folder.log})"])
    else:
        return 0
    return 1


if __name__ == "__main__":
    status = main(sys.argv[1], Folder(Path(sys.argv[2])))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # vLLM and the data loaders leave threads that may never end.
