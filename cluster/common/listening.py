"""The options that say how the endpoint listens, checked before anything starts."""

import ssl
from collections.abc import Sequence
from pathlib import Path

from configs.errors import UserError
from configs.schema.keys import Key
from serve.protocol.endpoint import API_KEY_VARIABLE, Listener


def certificate(cert: Path | None, key: Path | None) -> tuple[str | None, str | None]:
    """Check that both load, and return their absolute paths. Without `key`, `cert` must hold the key too."""
    if not cert:
        if key:
            raise UserError("--tls-key needs --tls-cert")
        return None, None
    paths = [str(path.expanduser().absolute()) for path in (cert, key or cert)]
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(paths[0], paths[1], password="")
    except ssl.SSLError:
        named = " and ".join(dict.fromkeys(paths))
        raise UserError(
            f"{named}: expected a PEM certificate and its private key, without a password"
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {' or '.join(dict.fromkeys(paths))}: {error.strerror}") from None
    return paths[0], paths[1]


def require_guard(listener: Listener, keys: Sequence[Key]) -> None:
    if not (keys or listener.may_be_open):
        advice = f"set {API_KEY_VARIABLE}, or pass --keys or --allow-anonymous"
        raise UserError(f"anyone who reaches {listener.host} could use it; {advice}")
