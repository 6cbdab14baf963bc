"""Parsing the URLs that commands are given. Without a scheme, only this host is reached by plain HTTP."""

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

from configs.errors import UserError


def parse_url(option: str, text: str, remote_scheme: str = "https") -> SplitResult:
    """A server's URL, as people paste it. Errors quote nothing that could hold a password or a token."""
    text = text.strip()
    if "@" in text:
        raise UserError(f"{option}: take the user name and password out of the URL")
    if "?" in text or "#" in text:
        raise UserError(f"{option}: give the server's own URL, with no `?` or `#`")
    try:
        url = urlsplit((text if "://" in text else f"//{text}").rstrip("/"))
        if not url.scheme:
            url = url._replace(scheme="http" if is_local(url) else remote_scheme)
        if (
            url.scheme in ("http", "https")
            and re.fullmatch(r"[\w.:-]+", url.hostname or "")
            and url.port != 0
        ):
            return url
    except ValueError:
        pass
    raise UserError(f"{option}: expected a URL such as https://HOST:PORT, found {text!r}")


def base_url(url: str) -> str:
    """Accept an endpoint as people paste it: without a scheme, or with an OpenAI client's `/v1`."""
    return parse_url("the endpoint", url).geturl().removesuffix("/v1")


def is_local(url: SplitResult) -> bool:
    try:
        address = ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return url.hostname == "localhost"
    return address.is_loopback or address.is_unspecified


def https_note(text: str) -> str:
    """A hint for an address that had no scheme and was taken as HTTPS. Empty for any other."""
    url = parse_url("the URL", text)
    if "://" in text or url.scheme == "http":
        return ""
    return f"{text} is taken as HTTPS; for plain HTTP on a network that you trust, write http://{text}"


def with_https_note(problem: str, text: str) -> str:
    note = https_note(text)
    return f"{problem}; {note}" if note else problem
