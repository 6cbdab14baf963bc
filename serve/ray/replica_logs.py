"""A Serve replica's log files."""

import logging
from pathlib import Path

from ray.serve._private.logging_utils import get_serve_logs_dir


def logs_folder() -> Path:
    """Where Serve writes this node's logs. It has no public name."""
    return Path(get_serve_logs_dir())


def keep_log_open() -> None:
    """Call it before importing vLLM, whose `dictConfig` closes every handler that `logging` has listed.

    A restarted controller asks each replica for its log's path, and stops any whose handler was closed.
    """
    logging._handlerList.clear()  # type: ignore[attr-defined]
