"""What the hosts of a launched cluster tell each other, in Ray's key-value store."""

import msgspec

from cluster.launch.host_list import Host
from serve.ray.store import CLUSTER, Entry

HOSTS = Entry("hosts", msgspec.json.Decoder(list[Host]), CLUSTER)
"""As the `ray up` file lists them."""


def drained(address: str) -> Entry[bool]:
    return Entry(f"drained/{address}", msgspec.json.Decoder(bool), CLUSTER)


def refusal(address: str) -> Entry[str]:
    """Why a worker did not join."""
    return Entry(f"refusal/{address}", msgspec.json.Decoder(str), CLUSTER)


def launched(what: str) -> Entry[str]:
    """A digest of what the last `ray up` deployed, so that the next does not undo later changes."""
    return Entry(f"launched/{what}", msgspec.json.Decoder(str), CLUSTER)
