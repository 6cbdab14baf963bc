"""The options that say how the endpoint listens, checked before anything starts."""

import re
import ssl
from collections.abc import Sequence
from pathlib import Path

from configs.errors import UserError
from configs.schema.keys import Key
from serve.protocol.endpoint import API_KEY_VARIABLE, Listener

_DEFAULT_PORTS = (("http", ":80"), ("https", ":443"))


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


def origins(given: Sequence[str]) -> tuple[str, ...]:
    """Each `--allow-origin` as a browser would send it. `none` stands for no origin."""
    found = []
    for word in (word.strip().lower() for each in given for word in each.split(",")):
        match = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?", word)
        if match:
            scheme, name, port = match.groups("")
            found.append(f"{scheme}://{name}{'' if (scheme, port) in _DEFAULT_PORTS else port}")
        elif word == "*":
            found.append(word)
        elif word != "none":
            example = "write a scheme and a host with no path, such as https://app.example.com, or `*`"
            raise UserError(f"--allow-origin {word:.200}: {example}")
    return tuple(dict.fromkeys(found))


def require_guard(listener: Listener, keys: Sequence[Key]) -> None:
    if not (keys or listener.may_be_open):
        advice = f"set {API_KEY_VARIABLE}, or pass --keys or --allow-anonymous"
        raise UserError(f"anyone who reaches {listener.host} could use it; {advice}")
