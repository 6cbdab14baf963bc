"""On the PYTHONPATH of all that tests start. A sixth of vLLM's import is the collector, finding nothing."""

import gc

gc.set_threshold(100_000)
