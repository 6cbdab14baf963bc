"""`make rehearse`: every GPU recipe against stock vLLM, on a simulated device. `docs/rehearsal.md` explains.

python -m tests.rehearsal [RECIPE...]
"""

import functools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ |= {"VLLM_LOGGING_LEVEL": "ERROR", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

from tests.heads import build_heads
from tests.models import build_tiny
from tests.rehearsal.configs import GPU_RECIPES
from tests.rehearsal.contest import rehearse
from tests.rehearsal.report import describe, misses


def main(recipes):
    print("SIMULATED. Each figure is specfleet's speed over that of stock vLLM's best K, or of its table.")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        heads = build_heads(Path(folder), build_tiny(Path(folder, "tiny")) / "target")
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            for result in pool.map(functools.partial(rehearse, heads=heads), recipes):
                print(f"\n{describe(result)}", flush=True)
                missed += len(misses(result))
    print(f"\nSIMULATED: {len(recipes)} recipes, {f'{missed} goals MISSED' if missed else 'every goal met'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or GPU_RECIPES))
