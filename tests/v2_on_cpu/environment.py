"""The variables that put `sitecustomize.py` and Triton's interpreter to work in an engine's processes."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
V2_ENV = {
    "PYTHONPATH": f"{Path(__file__).parent}:{Path(sys.prefix, 'triton')}:{ROOT}",
    "TRITON_INTERPRET": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}
