"""`--allow-origin`, as people type it."""

import pytest

from cluster.common.listening import origins
from cluster.deploy.listening import Options, merged
from configs.errors import UserError


def test_an_origin_is_written_as_a_browser_sends_it():
    given = [
        "HTTPS://App.Example.com:443/",
        "http://localhost:3000, http://[::1]:80",
        "https://app.example.com",
    ]
    assert origins(given) == ("https://app.example.com", "http://localhost:3000", "http://[::1]")


@pytest.mark.parametrize(
    "word", ["app.example.com", "https://a.example/chat", "https://*.example", "null", ""]
)
def test_what_no_browser_would_send_is_refused(word):
    with pytest.raises(UserError, match="a scheme and a host"):
        origins([word])


def test_an_update_keeps_the_origins_until_it_names_others_or_none():
    first = merged(Options(allowed_origins=["*"]), None, 1)
    assert merged(Options(port=9000), first, 1).allowed_origins == ("*",)
    assert merged(Options(allowed_origins=["none"]), first, 1).allowed_origins == ()
