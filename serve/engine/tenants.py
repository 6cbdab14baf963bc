"""Keeps tenants apart. Usage and latency both reveal a cache hit, so each has its own caches."""

import time
from typing import Any

from msgspec.structs import replace

from serve.engine.patches.install import patch
from serve.protocol.asgi import current_request

RECENT_S = 60.0
_CLIENTS_PRIORITY = 1 << 62  # Either way. In vLLM, a higher number runs later.
_BATCH_PRIORITY = _CLIENTS_PRIORITY + 1


class RecentTenants:
    """Whether a tenant shares the engine. It need not hold back while it has the engine to itself."""

    def __init__(self) -> None:
        self._served_at: dict[str, float] = {}

    def note(self, tenant: str) -> None:
        if tenant:  # The replica's own request at its start has none.
            self._served_at[tenant] = time.monotonic()

    def has_neighbour(self, tenant: str) -> bool:
        since = time.monotonic() - RECENT_S
        self._served_at = {each: at for each, at in self._served_at.items() if at > since}
        return any(each != tenant for each in self._served_at)


def with_tenant(request: Any) -> Any:
    """Tells the engine whose request it is, in fields that vLLM already carries there.

    vLLM hashes the salt into a prompt's first block. A client's own salt divides its tenant further.
    """
    call = current_request.get().call
    priority = (
        _BATCH_PRIORITY
        if call.is_batch
        else max(-_CLIENTS_PRIORITY, min(request.priority, _CLIENTS_PRIORITY))
    )
    return replace(request, cache_salt=f"{call.tenant}:{request.cache_salt or ''}", priority=priority)


def is_batch(request: Any) -> bool:
    return bool(request.priority == _BATCH_PRIORITY)


def tenant_of(request: Any) -> str:
    return str(request.cache_salt or "").partition(":")[0]


def separate_media(renderer: Any) -> None:
    """A client may give an image any `uuid`, and vLLM then uses whatever it has cached under that one."""
    process = renderer.process_for_engine_async

    async def process_own(prompt: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if names := prompt.get("multi_modal_uuids"):
            tenant = current_request.get().call.tenant
            own = {kind: [name and f"{tenant}:{name}" for name in each] for kind, each in names.items()}
            prompt = {**prompt, "multi_modal_uuids": own}
        return await process(prompt, *args, **kwargs)

    patch(renderer, "process_for_engine_async", process_own)
