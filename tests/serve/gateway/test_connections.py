"""The gateway's HTTP server, on a real socket: TLS, and clients that are slow or send too much."""

import asyncio
import contextlib
import json
import ssl
import subprocess
import time
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.common.listening import certificate
from configs.schema.fleet import Model
from serve.gateway import limits, relay, server
from serve.gateway.auth import Keyring
from serve.protocol.endpoint import Listener
from serve.protocol.frames import Frame
from tests.serve.gateway.stand_ins import routes_of

POST = (
    b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n"
)


class Endless:
    available, tracer, model = True, None, Model(name="a", model="a/b")

    def __init__(self):
        self.released = asyncio.Event()

    async def request(self, call):
        try:
            yield Frame(b"", status=200)
            while True:
                yield Frame(b"x" * 65536)
                await asyncio.sleep(0)
        finally:
            self.released.set()


@contextlib.asynccontextmanager
async def connected(*pair, trust=None, target=None):
    listener, target = Listener("127.0.0.1", 0, 1, *pair), target or Endless()
    http, opened = (
        server.Server(routes_of({"a": target}).app(Keyring()), listener),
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


class Queued(Endless):
    """Its stream has begun, but has no tokens to send."""

    def __init__(self, is_overloaded):
        super().__init__()
        self._overloaded_s = time.monotonic if is_overloaded else float

    def request(self, call):
        return relay.pad_under_overload(self._heartbeats(), self._overloaded_s)

    async def _heartbeats(self):
        try:
            yield Frame(b"", status=200, headers=[(b"content-type", b"text/event-stream")])
            for _ in range(100):
                await asyncio.sleep(0.2)
                yield Frame(b"")
            self.is_whole = True
        finally:
            self.released.set()


def test_a_client_that_never_reads_loses_its_place_in_a_full_queue(monkeypatch):
    monkeypatch.setattr(server, "UNREAD_S", 6)
    monkeypatch.setattr(relay, "PAD_AFTER_S", 0.1)

    async def run():
        async with connected(target=Queued(is_overloaded=True)) as (_, writer, target):
            writer.transport.pause_reading()
            writer.write(POST + b"{}")
            await target.released.wait()
            return hasattr(target, "is_whole")

    assert not asyncio.run(run())


@pytest.mark.parametrize("is_overloaded", [False, True])
def test_a_stream_is_padded_once_with_comments_and_only_under_overload(monkeypatch, is_overloaded):
    monkeypatch.setattr(relay, "PAD_AFTER_S", 0.1)

    async def run():
        async with contextlib.aclosing(Queued(is_overloaded).request(None)) as frames:
            return b"".join([(await anext(frames)).body for _ in range(5)])

    sent = asyncio.run(run())
    assert len(sent) == is_overloaded * 256 << 10
    assert all(line.startswith(b":") for line in sent.splitlines() if line)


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


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


TEXT = st.text('[]{}"\\a,:', max_size=6)


@settings(derandomize=True, database=None, deadline=None)
@given(st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_marks_in_text_are_no_structure_wherever_the_body_is_cut(value):
    for scan_bytes in (1, 2, 3, 7, 1000):
        with mock.patch.object(limits, "_SCAN_BYTES", scan_bytes):
            shape = asyncio.run(limits.shape_of(json.dumps(value).encode()))
        found = list(containers(value))
        assert shape == (
            depth(value),
            len(found),
            sum(len(each) for each in found if isinstance(each, dict)),
            sum(max(len(each) - 1, 0) for each in found),
        )
