"""Asking the model hub, with its failures as messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import HFValidationError

from configs.errors import UserError


class HubUnreachable(UserError):
    """The hub cannot be reached. The checkpoint itself may be fine."""


def files_on_hub(name: str, revision: str | None, subfolder: str | None = None) -> dict[str, int]:
    """The size of each file at the top of the repository, or of one of its folders."""
    with asking_hub(name):
        entries = hub.list_repo_tree(name, subfolder, revision=revision)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}


def download(name: str, file: str, revision: str | None) -> Path:
    """In this thread, so that Ctrl-C interrupts it."""
    with asking_hub(name):
        return Path(hub.hf_hub_download(name, file, revision=revision))


def cached(name: str, file: str, revision: str | None) -> Path | None:
    with asking_hub(name):
        found = hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


@contextmanager
def asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise UserError(f"{name!r} is neither a folder nor a hub name such as owner/model") from None
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the OS's.
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(answer, "status_code", None)
        if status in (401, 403, 404):
            raise UserError(
                f"the model hub has no {name} for you (HTTP {status}); "
                "check the name, and set HF_TOKEN if it is gated or private"
            ) from None
        if isinstance(error, OSError) and error.filename:
            raise UserError(f"cannot store {name}: {error}; set HF_HOME to another folder") from None
        raise unreachable(name, str(error).partition("\n")[0]) from None


def unreachable(name: str, cause: str) -> HubUnreachable:
    cause = "HF_HUB_OFFLINE is set" if hub_constants.HF_HUB_OFFLINE else cause
    return HubUnreachable(f"{name} is not on disk, and cannot be downloaded: {cause}")
