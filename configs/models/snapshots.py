"""A download's folder names its model and its commit, so another host can find the same files."""

import re
from dataclasses import replace

from configs.models.checkpoints import Checkpoint, renamed
from configs.schema.fleet import Model

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")


def origin(checkpoint: Checkpoint) -> Checkpoint:
    """The hub name and commit behind a download's folder. Any other checkpoint is its own origin."""
    match = _SNAPSHOT.fullmatch(checkpoint.name)
    return replace(checkpoint, name=match[1].replace("--", "/"), revision=match[2]) if match else checkpoint


def pinned(model: Model) -> Model:
    """Like `fetched`, but only each config.json is downloaded here."""
    return renamed(model, lambda checkpoint: str(checkpoint.pin()))


def portable(on_disk: Model) -> Model:
    """A form of the model that is equal on all hosts. It is only for comparing, and cannot be loaded."""

    def name(checkpoint: Checkpoint) -> str:
        source = origin(checkpoint)
        return source.name if source == checkpoint else f"{source.name}@{source.revision}"

    return renamed(on_disk, name)


def on_this_host(on_disk: Model) -> Model:
    """Replaces another host's folders with this host's. A host that joined late downloads them now."""
    return renamed(on_disk, lambda checkpoint: str(local(checkpoint).fetch()))


def local(checkpoint: Checkpoint) -> Checkpoint:
    """The folder itself if this host has it, or else what to download in its place."""
    return checkpoint if checkpoint.is_whole_folder() else origin(checkpoint)
