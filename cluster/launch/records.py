"""What the hosts of a launched cluster tell each other, in Ray's key-value store."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from cluster.deploy.fit import Need
from cluster.launch.host_list import Host
from configs.models.checkpoints import Checkpoint

T = TypeVar("T")
TIMEOUT_S = 30
_NAMESPACE = b"specfleet-launch"


@dataclass(frozen=True)
class Record(Generic[T]):
    key: str
    decoder: "msgspec.json.Decoder[T]"

    def get(self, gcs: Any) -> T | None:
        stored = gcs.internal_kv_get(self.key.encode(), _NAMESPACE, TIMEOUT_S)
        return self.decoder.decode(stored) if stored else None

    def put(self, gcs: Any, value: T) -> None:
        gcs.internal_kv_put(self.key.encode(), msgspec.json.encode(value), True, _NAMESPACE, TIMEOUT_S)


HOSTS = Record("hosts", msgspec.json.Decoder(list[Host]))
"""As the `ray up` file lists them."""
STAGED = Record("staged", msgspec.json.Decoder(list[tuple[Need, list[Checkpoint]]]))
"""The weights of the fleet that runs, for a host to download before it joins."""


def drained(address: str) -> Record[bool]:
    return Record(f"drained/{address}", msgspec.json.Decoder(bool))


def refusal(address: str) -> Record[str]:
    """Why a worker did not join."""
    return Record(f"refusal/{address}", msgspec.json.Decoder(str))


def launched(what: str) -> Record[str]:
    """A digest of what the last `ray up` brought, so that the next does not undo later changes."""
    return Record(f"launched/{what}", msgspec.json.Decoder(str))


def store(head: str) -> Any:
    import ray

    return ray._raylet.GcsClient(address=head)
