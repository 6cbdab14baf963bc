"""The gateways' address, TLS and who may call them. An option that an update leaves out keeps its value."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cluster.common import host
from cluster.common.client import DEFAULT_PORT
from cluster.common.listening import certificate, origins
from configs.errors import UserError
from serve.protocol.endpoint import Listener
from serve.ray.deployments import constructor_arguments


@dataclass(frozen=True)
class Options:
    host: str | None = None
    port: int | None = None
    gateways: int | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_anonymous: bool | None = None
    allowed_origins: Sequence[str] | None = None


def of_gateway(target: Any) -> Listener:
    return next(each for each in constructor_arguments(target) if isinstance(each, Listener))


def merged(options: Options, current: Listener | None, gateways: int) -> Listener:
    if options.tls_key and not options.tls_cert:
        raise UserError("--tls-key needs --tls-cert")
    given: dict[str, Any] = {
        name: str(value.expanduser().absolute()) if isinstance(value, Path) else value
        for name, value in asdict(options).items()
        if value is not None
    }
    if options.tls_cert:
        given.setdefault("tls_key", given["tls_cert"])
    if options.allowed_origins is not None:
        given["allowed_origins"] = origins(options.allowed_origins)
    if options.host is not None:
        given["host"] = host.resolve_address(options.host)
    return replace(current or Listener("127.0.0.1", DEFAULT_PORT, gateways), **given)


def url(listener: Listener, head: str) -> str:
    address = head if listener.host in ("0.0.0.0", "::") else listener.host
    return f"{listener.scheme}://{f'[{address}]' if ':' in address else address}:{listener.port}"


def require_usable(listener: Listener, current: Listener | None) -> None:
    """Runs on each host: the port must be free, and the certificate readable."""
    with host.reserved_port(listener.host, 0 if current and current.port == listener.port else listener.port):
        pass
    if listener.tls_cert and listener.tls_key:
        certificate(Path(listener.tls_cert), Path(listener.tls_key))
