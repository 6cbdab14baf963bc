"""Keeps what the engine caches for one tenant from every other. A cache hit shows, in usage and in time."""

from typing import Any

from msgspec.structs import replace

from serve.protocol.exchange import current_exchange


def salted(request: Any) -> Any:
    """vLLM hashes the salt into a prompt's first block. A client's own salt divides its tenant further."""
    tenant = current_exchange.get().call.tenant
    return replace(request, cache_salt=f"{tenant}:{request.cache_salt or ''}")


def tenant_of(request: Any) -> str:
    return str(request.cache_salt or "").partition(":")[0]


def separate_media(renderer: Any) -> None:
    """A client may name an image by any `uuid`, and vLLM then takes whatever has that name."""
    process = renderer.process_for_engine_async

    async def process_own(prompt: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if names := prompt.get("multi_modal_uuids"):
            tenant = current_exchange.get().call.tenant
            own = {kind: [name and f"{tenant}:{name}" for name in each] for kind, each in names.items()}
            prompt = {**prompt, "multi_modal_uuids": own}
        return await process(prompt, *args, **kwargs)

    renderer.process_for_engine_async = process_own
