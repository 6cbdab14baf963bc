"""Both real ends of the link on loopback, around a simulated drafter, and each end against a faulty other."""

import contextlib
import queue
import socket
import struct
import threading
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.speculation.marginal import MarginalCosts
from serve.link import listener, wire
from serve.link.client import PoolClient
from serve.link.connection import Address
from serve.pool import loop
from serve.protocol.drafts import Draft, Job
from tests.endpoint import eventually
from tests.serve.pool.simulated import CAPACITY, VOCABULARY, Drafter, continuation

SECRET, FREE = b"secret", MarginalCosts.free()
JOB = Job("r", 0, [1, 2, 3], 4)
ASK = wire.Ask([JOB], [], FREE, 5.0)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)


class Running:
    def __init__(self):
        self.awake, self._stop, self._drafter = threading.Event(), threading.Event(), Drafter()
        self.awake.set()
        self._loads = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()
        self.address = Address("127.0.0.1", self._loads.get(timeout=30).port, "pool", SECRET)

    def _serve(self):
        with contextlib.suppress(InterruptedError):
            loop.serve_targets(CAPACITY, self._run, "127.0.0.1", "pool", SECRET, self._report)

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
    with contextlib.closing(Running()) as running:
        yield running


def linked(address):
    client = PoolClient(VOCABULARY)
    client.connect(address)
    eventually(lambda: client.is_ready or client.state().problem)
    return client


def receive(peer, parser):
    while (message := parser.take()) is None:
        data = peer.recv(1 << 16)
        assert data, "closed without a word"
        parser.feed(data)
    return message


@contextlib.contextmanager
def raw_link(pool, secret=SECRET):
    with socket.create_connection(("127.0.0.1", pool.address.port), 10) as peer:
        parser = wire.Parser()
        if secret:
            peer.sendall(wire.encode(wire.Hello(b"n")))
            nonces = b"n" + receive(peer, parser).nonce
            peer.sendall(wire.encode(wire.Proof(wire.proof(secret, "target", "pool", nonces))))
        if secret == SECRET:
            assert receive(peer, parser) == wire.Welcome(CAPACITY.reach, 0)
            parser.trusted = True
        yield peer, parser


def frame(body, version=wire.VERSION, size=None):
    return struct.pack("!4sHI", b"SPFL", version, len(body) if size is None else size) + body


def assert_it_still_drafts(pool):
    assert linked(pool.address).ask([JOB], FREE, 30)[0].tokens == continuation(JOB.tokens, 4)


@pytest.mark.parametrize(
    ("secret", "sent", "cause"),
    [
        (b"another", b"", "needs the cluster's secret"),
        (None, wire.encode(wire.Proof(b"")), "needs the cluster's secret"),
        (None, wire.encode(ASK), "malformed"),
        (None, b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (None, frame(b"", version=2), "version 2 of the link, not 1"),
        (None, frame(b"", size=2000), "2000 bytes is above the limit of 1024"),
        (SECRET, frame(b"", size=wire.MAX_FRAME_BYTES + 1), "above the limit"),
        (SECRET, frame(b"\xc1"), "malformed"),
        (SECRET, frame(b"\x95\xa3Ask\xdd\xff\xff\xff\xff"), "malformed"),
        (SECRET, wire.encode(wire.Answer([], 0, 0)), "expected Ask"),
        (SECRET, wire.encode(wire.Ask([Job("r", 0, [-1], 1)], [], FREE, 1)), "out of range"),
        (SECRET, wire.encode(wire.Ask([Job("r", 0, [1], 99)], [], FREE, 1)), "out of range"),
        (SECRET, wire.encode(wire.Ask([Job("r", 0, [], 1)], [], FREE, 1)), "out of range"),
        (SECRET, wire.encode(wire.Ask([Job("r", 0, [1] * 401, 1)], [], FREE, 1)), "reach of 400"),
        (SECRET, wire.encode(wire.Ask([Job("r", 0, [1], 1, b"x")], [], FREE, 1)), "hidden states"),
        (SECRET, wire.encode(wire.Ask([Job("r", 5, [1], 1)], [], FREE, 1)), "does not go on"),
        (SECRET, wire.encode(wire.Ask([JOB], [], replace(FREE, chances=(1,)), 1)), "costs"),
        (SECRET, wire.encode(wire.Ask([JOB], [], FREE, float("nan"))), "the wait"),
        *(
            (SECRET, wire.encode(wire.Ask([JOB], [], replace(FREE, **{name: float("inf")}), 1)), "costs")
            for name in vars(FREE)
            if name != "chances"
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_pool_says_why_it_refuses_and_goes_on(pool, secret, sent, cause):
    with raw_link(pool, secret) as (peer, parser):
        peer.sendall(sent)
        assert cause in receive(peer, parser).reason
        assert peer.recv(1) == b""
    assert_it_still_drafts(pool)


def test_a_stranger_who_says_nothing_is_sent_away(pool, monkeypatch):
    monkeypatch.setattr(listener, "GREETING_S", 0.1)
    with raw_link(pool, None) as (peer, parser):
        assert "took too long" in receive(peer, parser).reason


@pytest.mark.parametrize("change", [{"secret": b"another"}, {"pool": "another"}])
def test_a_target_sends_no_text_to_a_pool_that_is_not_its_own(pool, change):
    client = linked(replace(pool.address, **change))
    assert (client.is_ready, client.state().problem) == (
        False,
        "it is another pool, or lacks this cluster's secret",
    )


@st.composite
def damaged(draw):
    body = bytearray(msgspec.msgpack.encode(wire.Ask([JOB, Job("s", 0, [4], 2)], ["q"], FREE, 1.0)))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(body)))
        body[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=3))
    return frame(bytes(body))


FUZZ = damaged() | st.binary(max_size=60).map(frame) | st.binary(min_size=10, max_size=60)


@SEEDED
@given(FUZZ, st.booleans(), st.integers(1, 50))
def test_the_parser_gives_a_message_or_a_clear_error_however_bytes_are_divided(data, trusted, piece):
    def outcome(pieces):
        parser = wire.Parser()
        parser.trusted = trusted
        try:
            for each in pieces:
                parser.feed(each)
                if message := parser.take():
                    return repr(message)
        except wire.LinkError as error:
            return str(error)

    assert outcome([data]) == outcome(data[at : at + piece] for at in range(0, len(data), piece))


def test_no_frame_from_a_target_stops_the_pool():
    @SEEDED
    @given(FUZZ)
    def send(data):
        with raw_link(pool) as (peer, _), contextlib.suppress(OSError):
            peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)
            while peer.recv(1 << 16):
                pass

    with contextlib.closing(Running()) as pool:
        send()
        eventually(lambda: (pool.load.targets, pool.load.requests, pool.load.kv_use) == (0, 0, 0))
        assert_it_still_drafts(pool)


def test_an_ended_request_is_freed_without_another_ask():
    with contextlib.closing(Running()) as pool:
        client = linked(pool.address)
        client.ask([JOB], FREE, 30)
        eventually(lambda: pool.load.requests == 1)
        client.forget("r")
        client.tick()
        eventually(lambda: (pool.load.targets, pool.load.requests, pool.load.kv_use) == (1, 0, 0))


def test_a_frozen_pool_is_waited_for_once_and_a_slow_one_ever_more_seldom():
    with contextlib.closing(Running()) as pool:
        client, rests = linked(pool.address), []
        for number in range(4):
            pool.awake.clear()
            assert client.ask([Job(str(number), 0, [1], 4)], FREE, 0.01) == [Draft(str(number), [], [])]
            assert not client.is_ready
            pool.awake.set()
            eventually(lambda: client._link.is_ready)
            rests.append(next(steps for steps in range(99) if client.is_ready or client.tick()))
        assert (rests, client.state().deadline_misses) == ([0, 2, 6, 14], 4)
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
                return faulty.send(peer, wire.Answer([draft], 0, 0))

    with contextlib.closing(listener.Listener("127.0.0.1", "pool", SECRET, wire.Welcome(99, 0))) as faulty:
        threading.Thread(target=answer, daemon=True).start()
        client = linked(Address("127.0.0.1", faulty.port, "pool", SECRET))
        assert client.ask([JOB], FREE, 30) == [Draft("r", [], [])]
        assert cause in client.state().problem
