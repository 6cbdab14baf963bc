"""The URLs that `specfleet dashboards` is given."""

import re
from urllib.parse import SplitResult, urlsplit

from configs.errors import UserError


def parse_url(option: str, text: str) -> SplitResult:
    """A server's URL, as people paste it. Errors quote nothing that could hold a password or a token."""
    text = text.strip()
    if "@" in text:
        raise UserError(f"{option}: take the user name and password out of the URL")
    if "?" in text or "#" in text:
        raise UserError(f"{option}: give the server's own URL, with no `?` or `#`")
    try:
        url = urlsplit((text if "://" in text else f"http://{text}").rstrip("/"))
        if (
            url.scheme in ("http", "https")
            and re.fullmatch(r"[\w.:-]+", url.hostname or "")
            and url.port != 0
        ):
            return url
    except ValueError:
        pass
    raise UserError(f"{option}: expected a URL such as http://HOST:PORT, found {text!r}")
