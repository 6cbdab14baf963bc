"""The gateway's HTTP server, on a real socket: TLS, and clients that are slow or send too much."""

import asyncio
import contextlib
import json
import ssl
import subprocess
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.listening import certificate
from configs.fleet import Model
from serve.frames import Frame
from serve.gateway import Listener, limits, server
from serve.gateway.guard import Keyring
from serve.gateway.routes import Routes

POST = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n"


class Endless:
    available, model = True, Model(name="a", model="a/b")

    def __init__(self):
        self.released = asyncio.Event()

    async def respond(self, call):
        try:
            yield Frame(b"", status=200)
            while True:
                yield Frame(b"x" * 65536)
                await asyncio.sleep(0)
        finally:
            self.released.set()


@contextlib.asynccontextmanager
async def connected(*pair, trust=None):
    listener, target = Listener("127.0.0.1", 0, 1, *pair), Endless()
    http, opened = (
        server.Server(Routes({"a": target}).app(Keyring(), Counter()), listener),
        server.listen(listener),
    )
    serving = asyncio.create_task(http.serve([opened]))
    reader, writer = await asyncio.open_connection(*opened.getsockname(), ssl=trust)
    try:
        async with asyncio.timeout(30):
            yield reader, writer, target
    finally:
        writer.transport.abort()
        http.should_exit = True
        await serving


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        pytest.param(b"", b"", id="nothing"),
        pytest.param(POST[:30], b"", id="half of the headers"),
        pytest.param(POST + b"{", b"HTTP/1.1 408", id="half of the body"),
        pytest.param(POST[:-2] + b"a: b\r\n" * 50_000, b"HTTP/1.1 400", id="endless headers"),
    ],
)
def test_a_request_that_never_ends_loses_its_connection(monkeypatch, sent, answer):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 1)
    monkeypatch.setattr(limits, "BODY_PAUSE_S", 0.1)

    async def run():
        async with connected() as (reader, writer, _):
            writer.write(sent)
            return await reader.read()

    assert asyncio.run(run())[:12] == answer


def test_a_client_that_stops_reading_lets_go_of_its_replica(monkeypatch):
    monkeypatch.setattr(server, "UNREAD_S", 6)

    async def run():
        async with connected() as (_, writer, target):
            writer.write(POST + b"{}")
            return await target.released.wait()

    assert asyncio.run(run())


def test_it_speaks_tls_with_the_certificate_given(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    making = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-out",
        cert,
        "-keyout",
        key,
        *subject,
    ]
    subprocess.run(making, check=True, capture_output=True)

    async def run():
        trust = ssl.create_default_context(cafile=cert)
        async with connected(*certificate(cert, key), trust=trust) as (reader, writer, _):
            writer.write(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
            return await reader.readline()

    assert asyncio.run(run()) == b"HTTP/1.1 200 OK\r\n"


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


TEXT = st.text('[]{}"\\a', max_size=6)


@settings(derandomize=True, database=None, deadline=None)
@given(st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_brackets_in_text_are_no_nesting(value):
    assert limits.nesting(json.dumps(value).encode()) == depth(value)
