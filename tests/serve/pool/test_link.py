"""Both real ends of the link on loopback, around a simulated drafter, and each end against a faulty other."""

import contextlib
import queue
import random
import select
import socket
import struct
import threading
import time
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.speculation.marginal import MarginalCosts
from serve.link import server, wire
from serve.link.client import PoolClient
from serve.link.connection import Address
from serve.link.encryption import Cipher, KeyExchange
from serve.pool import loop
from serve.protocol.drafts import Draft, Job
from tests.endpoint import eventually
from tests.serve.pool.simulated import CAPACITY, VOCABULARY, Drafter, continuation

SECRET, FREE = b"secret", MarginalCosts.free()
JOB = Job("r", 0, [1, 2, 3], 4)
QUERY = wire.DraftQuery([JOB], [], FREE, 5.0)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)


class RunningPool:
    def __init__(self, capacity=CAPACITY):
        self.awake, self._stop, self._drafter = threading.Event(), threading.Event(), Drafter(capacity)
        self.awake.set()
        self._loads = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()
        self.address = Address("127.0.0.1", self._loads.get(timeout=30).port, "pool", SECRET)

    def _serve(self):
        with contextlib.suppress(InterruptedError):
            loop.serve_targets(self._drafter.capacity, self._run, "127.0.0.1", "pool", SECRET, self._report)

    def _run(self, work):
        self.awake.wait()
        return self._drafter(work)

    def _report(self, load):
        self.load = load
        self._loads.put(load)
        if self._stop.is_set():
            raise InterruptedError

    def close(self):
        self._stop.set()
        self.awake.set()
        self._thread.join()


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(RunningPool()) as running:
        yield running


def linked(address):
    client = PoolClient(VOCABULARY)
    client.connect(address)
    eventually(lambda: client.is_ready or client.state().problem)
    return client


def frame(body, version=wire.VERSION, size=None):
    return struct.pack("!4sHI", b"SPFL", version, len(body) if size is None else size) + body


def packed(message):
    return msgspec.msgpack.encode(message)


class RawPeer:
    """One end of a connection, which sends whatever the test wants."""

    def __init__(self, connection):
        self.socket, self.codec = connection, wire.Codec()

    def send(self, data):
        """A message or a frame's body, encrypted if encryption has started."""
        body = data if isinstance(data, bytes) else packed(data)
        self.socket.sendall(frame(self.codec.cipher.encrypt(body) if self.codec.cipher else body))

    def receive(self):
        while (message := self.codec.next_message()) is None:
            data = self.socket.recv(1 << 16)
            assert data, "closed without a word"
            self.codec.feed(data)
        return message

    def exchange_keys(self, role="target", secret=SECRET):
        exchange = KeyExchange(role, "pool", secret)
        self.send(wire.Hello(exchange.public_key))
        self.codec.start_encryption(exchange, self.receive())

    def authenticate(self):
        self.exchange_keys()
        assert self.receive() == wire.DrafterInfo(CAPACITY.reach, 0)
        self.send(wire.Confirm())

    def read_to_the_end(self):
        return b"".join(iter(lambda: self.socket.recv(1 << 16), b""))


@contextlib.contextmanager
def raw_link(pool):
    with socket.create_connection(("127.0.0.1", pool.address.port), 10) as connection:
        yield RawPeer(connection)


@contextlib.contextmanager
def one_connection(handle):
    """Listens on loopback, and hands the first connection to `handle` in a thread. Yields the address."""

    def accept():
        with listening.accept()[0] as connection:
            handle(connection)

    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        yield Address("127.0.0.1", listening.getsockname()[1], "pool", SECRET)
        thread.join(30)


def relay_to(pool, seen):
    """Forwards both directions, and appends all that passes to `seen`."""

    def forward(target):
        with socket.create_connection(("127.0.0.1", pool.address.port)) as upstream:
            other = {target: upstream, upstream: target}
            while True:
                for end in select.select(list(other), [], [])[0]:
                    data = end.recv(1 << 16)
                    if not data:
                        return
                    seen.extend(data)
                    other[end].sendall(data)

    return one_connection(forward)


def assert_it_still_drafts(pool):
    assert linked(pool.address).ask([JOB], FREE, 30)[0].tokens == continuation(JOB.tokens, 4)


def assert_refused(pool, peer, cause):
    assert cause in peer.receive().reason
    assert peer.socket.recv(1) == b""
    assert_it_still_drafts(pool)


def only_strings(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (frame(packed(QUERY)), "malformed"),
        (frame(packed(wire.Confirm())), "malformed"),
        (frame(packed(wire.Refused(""))), "expected a handshake"),
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (frame(b"", version=1), "version 1 of the link, not 2"),
        (frame(b"", size=2000), "2000 bytes is above the limit of 1024"),
    ],
    ids=only_strings,
)
def test_the_pool_says_why_it_refuses_a_first_frame_and_goes_on(pool, sent, cause):
    with raw_link(pool) as peer:
        peer.socket.sendall(sent)
        assert_refused(pool, peer, cause)


@pytest.mark.parametrize("key", [b"short", bytes(32)])
def test_the_pool_refuses_a_public_key_that_is_not_valid(pool, key):
    with raw_link(pool) as peer:
        peer.send(wire.Hello(key))
        assert isinstance(peer.receive(), wire.Hello)
        assert_refused(pool, peer, "public key is not valid")


@pytest.mark.parametrize(
    ("send", "cause"),
    [
        (lambda peer: peer.send(wire.Confirm()), "needs the cluster's secret"),
        (lambda peer: peer.socket.sendall(frame(packed(wire.Confirm()))), "needs the cluster's secret"),
        (lambda peer: peer.socket.sendall(frame(b"", size=2000)), "above the limit of 1024"),
    ],
    ids=only_strings,
)
def test_a_peer_with_another_secret_is_refused_and_can_read_nothing(pool, caplog, send, cause):
    with raw_link(pool) as peer:
        peer.exchange_keys(secret=b"another")
        with pytest.raises(wire.WrongKeyError):
            peer.receive()
        send(peer)
        assert cause.encode() not in peer.read_to_the_end()
    assert cause in caplog.text
    assert_it_still_drafts(pool)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"\xc1", "malformed"),
        (b"\x95\xaaDraftQuery\xdd\xff\xff\xff\xff", "malformed"),
        (wire.DraftReply([], 0, 0), "expected DraftQuery"),
        (wire.DraftQuery([Job("r", 0, [-1], 1)], [], FREE, 1), "out of range"),
        (wire.DraftQuery([Job("r", 0, [1], 99)], [], FREE, 1), "out of range"),
        (wire.DraftQuery([Job("r", 0, [], 1)], [], FREE, 1), "out of range"),
        (wire.DraftQuery([Job("r", 0, [1] * 401, 1)], [], FREE, 1), "context of 400"),
        (wire.DraftQuery([Job("r", 0, [1], 1, b"x")], [], FREE, 1), "hidden states"),
        (wire.DraftQuery([Job("r", 5, [1], 1)], [], FREE, 1), "does not go on"),
        (wire.DraftQuery([JOB], [], replace(FREE, chances=(1,)), 1), "costs"),
        (wire.DraftQuery([JOB], [], FREE, float("nan")), "the wait"),
        *(
            (wire.DraftQuery([JOB], [], replace(FREE, **{name: float("inf")}), 1), "costs")
            for name in vars(FREE)
            if name != "chances"
        ),
    ],
    ids=only_strings,
)
def test_the_pool_says_why_it_refuses_a_targets_message_and_goes_on(pool, sent, cause):
    with raw_link(pool) as peer:
        peer.authenticate()
        peer.send(sent)
        assert_refused(pool, peer, cause)


def test_the_pool_refuses_an_oversized_frame_from_a_target(pool):
    with raw_link(pool) as peer:
        peer.authenticate()
        peer.socket.sendall(frame(b"", size=wire.MAX_FRAME_BYTES + 1))
        assert_refused(pool, peer, "above the limit")


@pytest.mark.parametrize(
    "alter",
    [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data * 2],
    ids=["flipped", "repeated"],
)
def test_a_frame_that_is_altered_or_repeated_ends_the_link(pool, alter):
    with raw_link(pool) as peer:
        peer.authenticate()
        peer.socket.sendall(alter(peer.codec.encode(wire.DraftQuery([JOB], [], FREE, 0.0))))
        assert_refused(pool, peer, "altered on the way")


def test_each_connection_and_direction_has_its_own_key():
    target, encrypted = KeyExchange("target", "pool", SECRET), set()
    for _ in range(2):  # The second time, the target's `Hello` is a repeat.
        pool = KeyExchange("pool", "pool", SECRET)
        encrypted.add(target.cipher(pool.public_key).encrypt(b"the same"))
        encrypted.add(pool.cipher(target.public_key).encrypt(b"the same"))
    assert len(encrypted) == 4


def test_a_peer_that_says_nothing_is_disconnected(pool, monkeypatch):
    monkeypatch.setattr(server, "HANDSHAKE_TIMEOUT_S", 0.1)
    with raw_link(pool) as peer:
        assert "took too long" in peer.receive().reason


def test_the_oldest_of_too_many_unauthenticated_peers_is_disconnected(pool, monkeypatch):
    monkeypatch.setattr(server, "HANDSHAKE_TIMEOUT_S", 60)
    monkeypatch.setattr(server, "MAX_UNAUTHENTICATED", 1)
    with raw_link(pool) as oldest, raw_link(pool) as newest:
        assert "took too long" in oldest.receive().reason
        newest.authenticate()


@pytest.mark.parametrize("encrypted", [True, False], ids=["encrypted", "control without the cipher"])
def test_a_relay_between_the_ends_sees_no_tokens_or_hidden_states(monkeypatch, encrypted):
    if not encrypted:
        monkeypatch.setattr(Cipher, "encrypt", lambda _, data: data)
        monkeypatch.setattr(Cipher, "decrypt", lambda _, data: bytes(data))
    rng, seen = random.Random(0), bytearray()
    job = Job("a request's id", 0, rng.choices(range(VOCABULARY), k=16), 7, rng.randbytes(16 * 8))
    with (
        contextlib.closing(RunningPool(CAPACITY._replace(state_bytes=8))) as pool,
        relay_to(pool, seen) as relay,
    ):
        client = linked(relay)
        (draft,) = client.ask([job], FREE, 30)
        client._link.close("the test is over")
    assert len(draft.tokens) == 7
    private = [packed(job.tokens), packed(draft.tokens), job.request.encode()]
    private += [job.states[at : at + 8] for at in range(0, len(job.states), 8)]
    assert {part in seen for part in private} == {not encrypted}


def test_a_target_names_the_version_of_a_pool_from_another_release():
    def refuse(connection):
        RawPeer(connection).receive()
        connection.sendall(frame(packed(wire.Refused("")), version=1))

    with one_connection(refuse) as address:
        assert "version 1 of the link, not 2" in linked(address).state().problem


def test_a_target_sends_nothing_after_its_hello_to_a_pool_without_the_secret():
    def pretend(connection):
        peer = RawPeer(connection)
        peer.exchange_keys("pool", b"another")
        peer.send(wire.DrafterInfo(99, 0))
        received.append(peer.read_to_the_end())

    received, client = [], PoolClient(VOCABULARY)
    with one_connection(pretend) as address:
        client.connect(address)
        client.tell([JOB], FREE)
        eventually(lambda: client.state().problem)
    assert received == [b""]


@pytest.mark.parametrize("change", [{"secret": b"another"}, {"pool": "another"}])
def test_a_target_sends_no_text_to_a_pool_that_is_not_its_own(pool, change):
    client = linked(replace(pool.address, **change))
    assert (client.is_ready, client.state().problem) == (
        False,
        "it is another pool, or lacks this cluster's secret",
    )


@st.composite
def damaged(draw):
    query = wire.DraftQuery([JOB, Job("s", 0, [4], 2)], ["q"], FREE, 1.0)
    body = bytearray(packed(query))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(body)))
        body[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=3))
    return bytes(body)


# A body, and whether it gets a proper frame.
FUZZ = st.tuples(damaged() | st.binary(max_size=60), st.just(True)) | st.tuples(
    st.binary(min_size=10, max_size=60), st.just(False)
)


@SEEDED
@given(FUZZ, st.booleans(), st.integers(1, 50))
def test_the_codec_gives_a_message_or_a_clear_error_however_bytes_are_divided(fuzz, encrypted, piece):
    def cipher():
        return Cipher(bytes(32), bytes(32))

    def outcome(pieces):
        codec = wire.Codec()
        if encrypted:
            codec.cipher, codec.is_authenticated = cipher(), True
        try:
            for each in pieces:
                codec.feed(each)
                if message := codec.next_message():
                    return repr(message)
        except wire.LinkError as error:
            return str(error)

    data, framed = fuzz
    if framed:
        data = frame(cipher().encrypt(data) if encrypted else data)
    assert outcome([data]) == outcome(data[at : at + piece] for at in range(0, len(data), piece))


def test_no_frame_from_a_target_stops_the_pool():
    @SEEDED
    @given(FUZZ)
    def send(fuzz):
        data, framed = fuzz
        with raw_link(pool) as peer:
            peer.authenticate()
            with contextlib.suppress(OSError):
                if framed:
                    peer.send(data)
                else:
                    peer.socket.sendall(data)
                peer.socket.shutdown(socket.SHUT_WR)
                peer.read_to_the_end()

    with contextlib.closing(RunningPool()) as pool:
        send()
        eventually(lambda: (pool.load.targets, pool.load.requests, pool.load.kv_use) == (0, 0, 0))
        assert_it_still_drafts(pool)


def test_a_frame_that_is_half_sent_at_the_deadline_is_finished_in_the_background():
    width = 1 << 20
    with contextlib.closing(RunningPool(CAPACITY._replace(state_bytes=width))) as pool:
        client = linked(pool.address)
        pool.awake.clear()
        client.tell([Job("freezes the pool", 0, [1], 0, bytes(width))], FREE)
        began = time.monotonic()
        assert client.ask([Job("r", 0, [1] * 24, 2, bytes(24 * width))], FREE, 0.2) == [Draft("r", [], [])]
        assert time.monotonic() - began < 5
        assert not client.is_ready
        pool.awake.set()
        eventually(lambda: client.is_ready)
        assert client.ask([Job("r", 24, [2], 2, bytes(width))], FREE, 30)[0].tokens


def test_an_ended_request_is_freed_without_another_ask():
    with contextlib.closing(RunningPool()) as pool:
        client = linked(pool.address)
        client.ask([JOB], FREE, 30)
        eventually(lambda: pool.load.requests == 1)
        client.forget("r")
        client.tick()
        eventually(lambda: (pool.load.targets, pool.load.requests, pool.load.kv_use) == (1, 0, 0))


def test_a_frozen_pool_is_waited_for_once_and_a_slow_one_ever_more_seldom():
    with contextlib.closing(RunningPool()) as pool:
        client, backoffs = linked(pool.address), []
        for number in range(4):
            pool.awake.clear()
            assert client.ask([Job(str(number), 0, [1], 4)], FREE, 0.01) == [Draft(str(number), [], [])]
            assert not client.is_ready
            pool.awake.set()
            eventually(lambda: client._link.is_ready)
            backoffs.append(next(steps for steps in range(99) if client.is_ready or client.tick()))
        assert (backoffs, client.state().deadline_misses) == ([0, 2, 6, 14], 4)
        assert client.ask([JOB], FREE, 30)[0].tokens == continuation(JOB.tokens, 4)
    eventually(lambda: client.state().problem == "it closed the link")  # Although it is idle.


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        (Draft("r", [VOCABULARY], [1]), "outside the vocabulary"),
        (Draft("r", [-1], [1]), "outside the vocabulary"),
        (Draft("r", [1] * 5, [1] * 5), "too long"),
        (Draft("other", [1], [1]), "not asked for"),
        (Draft("r", [1], []), "confidences"),
    ],
)
def test_a_bad_draft_never_reaches_the_engine(draft, cause):
    def answer():
        while True:
            for peer, _ in faulty.poll(1):
                return faulty.send(peer, wire.DraftReply([draft], 0, 0))

    with contextlib.closing(
        server.PoolServer("127.0.0.1", "pool", SECRET, wire.DrafterInfo(99, 0))
    ) as faulty:
        threading.Thread(target=answer, daemon=True).start()
        client = linked(Address("127.0.0.1", faulty.port, "pool", SECRET))
        assert client.ask([JOB], FREE, 30) == [Draft("r", [], [])]
        assert cause in client.state().problem
