"""Keeps a Serve replica's log open when vLLM sets up its own."""

import logging


def keep_log_open() -> None:
    """Call it before importing vLLM, whose `dictConfig` closes every handler that `logging` has listed.

    A restarted controller asks each replica for its log's path, and stops any whose handler was closed.
    """
    logging._handlerList.clear()  # type: ignore[attr-defined]
