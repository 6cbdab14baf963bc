"""The state that a fleet's replicas and gateways share, and that outlives them.

It is stored on the head. No request waits for it, so that workers go on answering while the head is down.
"""

import secrets

import msgspec

from autoscale.speculation import Knowledge
from configs.schema.fleet import K
from configs.schema.keys import Key
from serve.protocol.reports import Scaling
from serve.ray.store import LIVE_STATE, Entry, in_thread
from serve.state.crashes import Crashes

keys = Entry("keys", msgspec.json.Decoder(list[Key]))
has_started = Entry("started", msgspec.json.Decoder(bool))
"""Set once every model has been seen to run."""
file_ks = Entry("file-ks", msgspec.json.Decoder(dict[str, K]))
"""Each model's `k` in the fleet file that was last deployed."""


def operators_k(model: str) -> Entry[K]:
    """The last K that an operator set. It overrides the fleet file's, until that changes: see `pins`."""
    return Entry(f"k/{model}", msgspec.json.Decoder(K))


def learned(model: str) -> Entry[Knowledge]:
    """What the model's controllers know, for a new replica to start from."""
    return Entry(f"knowledge/{model}", msgspec.json.Decoder(Knowledge))


def crashes(model: str) -> Entry[Crashes]:
    return Entry(f"crashes/{model}", msgspec.json.Decoder(Crashes))


def scaling(application: str) -> Entry[Scaling]:
    """The last decision of the application's autoscaling policy."""
    return Entry(f"scaling/{application}", msgspec.json.Decoder(Scaling))


def wake_signal(application: str) -> Entry[str]:
    """Keeps changing while something waits for an application that has no replica."""
    return Entry(f"wake/{application}", msgspec.json.Decoder(str))


async def wake(application: str) -> None:
    """Ask the autoscaler to start an application that has scaled to zero."""
    await wake_signal(application).try_put(secrets.token_hex(8))


async def link_secret() -> bytes:
    """The secret between targets and pools. Whoever asks first makes it, and only Ray's users can read it."""

    def get_or_create() -> bytes:
        LIVE_STATE.put("link-secret", secrets.token_bytes(32), overwrite=False)
        secret = LIVE_STATE.get("link-secret")
        assert secret is not None
        return secret

    return await in_thread(get_or_create)
