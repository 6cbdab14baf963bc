"""Where the gateway sends a request, and when it gives up, with stand-ins for the replicas."""

import asyncio
import json
import random
from collections import Counter

import pytest

from configs.schema.policy import Policy
from serve.gateway import dispatch
from serve.gateway.dispatch import Dispatcher
from serve.gateway.failover import heartbeat
from serve.protocol.errors import Refusal, Unreachable
from serve.protocol.frames import Call, Frame, Tokens, decode_call, encode
from serve.protocol.liveness import SchedulerStatus, StallDetector
from serve.protocol.transcript import ReplayFilter, ReplayMismatch, unpack_transcript
from serve.replica.admission import AdmissionControl

TOKENS = 6
HARMS = {
    b"deadly": "crashed",
    b"stalling": "silent",
    b"growing": "out of memory",
    b"unreadable": "early unplugged",
    b"unprefillable": "early killed",
}


class Replicas:
    """Each counts to `TOKENS`. A fault strikes at the third token, or before the first if it is early.

    A replica may have one, and so may a request: its body is then the fault's name.
    """

    def __init__(self, names, minimum=None, **faults):
        self.queues = {name: AdmissionControl(1) for name in names}
        self.faults, self.visited, self.wakes = faults, [], 0
        self.gate = asyncio.Event()
        self.dispatcher, self.host, self.shared, self.asked = Dispatcher("chat", self), "healthy", {}, 0
        if minimum is not None:
            self.dispatcher.policy = Policy(version=1, min_replicas=minimum, max_replicas=9)

    async def ask(self, body=b"", sequences=1, tenant=""):
        call = Call("POST", "/", [], body, sequences, tenant=tenant)
        frames = [frame async for frame in self.dispatcher.dispatch(call)]
        assert [frame.status for frame in frames if frame.status] == [200]
        return b"".join(frame.body for frame in frames)

    def listed(self):
        return self.queues

    async def wake(self):
        self.wakes += 1

    async def host_state(self, name):
        return self.host

    def share(self, request, verdict):
        self.shared[request] = verdict

    async def call(self, name, encoded):
        self.asked += 1
        await asyncio.sleep(0)
        call, queue = decode_call(encoded), self.queues[name]
        admission = queue.admit(call)
        yield encode(Frame(b"", admission=admission))
        self.visited.append(name)
        try:
            if call.body.startswith(b"slow"):
                await self.gate.wait()
            first = len(unpack_transcript(call.transcript))
            for token in range(first, TOKENS):
                fault = HARMS.get(call.body) or self.faults.get(name)
                if fault and token >= (0 if fault.startswith("early ") else 2):
                    yield await self._fail(name, fault.removeprefix("early "))
                status = 200 if token == first else None
                yield encode(Frame(b"%d" % token, [Tokens(0, 0, [token])], token == TOKENS - 1, status))
        finally:
            queue.release(call)

    async def _fail(self, name, fault):
        if fault == "silent":
            await asyncio.Event().wait()
        del self.queues[name]
        if fault == "out of memory":
            self.host = "short of memory"
        if fault in ("unplugged", "out of memory"):
            raise Unreachable
        return encode(Frame(b"", lost=fault))


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(dispatch, "POLL_PERIOD_S", 0.001)
    monkeypatch.setattr(dispatch, "POLLS_PER_KEEP_ALIVE", 10**9)
    monkeypatch.setattr(heartbeat, "HEARTBEAT_S", 0.05)


async def settled():
    await asyncio.sleep(0.02)


@pytest.mark.parametrize("fault", ["killed", "crashed", "unplugged", "silent"])
def test_a_stream_goes_on_elsewhere_with_nothing_lost_or_repeated(fault):
    replicas = Replicas("abc", b=fault)

    async def run():
        return [await replicas.ask() for _ in range(3)]

    assert asyncio.run(run()) == [b"012345"] * 3
    assert replicas.dispatcher.failovers == {"retried": 0, "resumed": 1, "failed": 0}


def test_a_stream_waits_for_the_only_replicas_successor():
    async def run():
        replicas = Replicas("a", a="killed")
        asking = asyncio.create_task(replicas.ask())
        await settled()
        assert replicas.dispatcher.waiting == 1
        replicas.queues["b"] = AdmissionControl(1)
        return await asking

    assert asyncio.run(run()) == b"012345"


@pytest.mark.parametrize("harmful", HARMS)
@pytest.mark.parametrize(("names", "killed"), [("a", 1), ("abcdef", 2)])
def test_a_harmful_request_ends_with_an_error_spares_the_rest_and_is_refused_next_time(
    names, killed, harmful
):
    replicas = Replicas(names)
    with pytest.raises(Refusal, match="with this request in") as refusal:
        asyncio.run(replicas.ask(harmful))
    assert (refusal.value.status, len(replicas.visited)) == (500, killed)
    assert replicas.dispatcher.failovers["failed"] == 1

    at_another_gateway = Replicas(names)
    at_another_gateway.dispatcher.quarantine.adopt(replicas.shared)
    replicas.queues["new"] = AdmissionControl(1)
    for gateway in (replicas, at_another_gateway):
        with pytest.raises(Refusal, match="refused for 30 minutes") as refusal:
            asyncio.run(gateway.ask(harmful))
        assert refusal.value.status == 400
    assert (len(replicas.visited), at_another_gateway.visited) == (killed, [])


@pytest.mark.parametrize("harmful", HARMS)
def test_a_suspect_is_kept_from_the_last_replica_which_goes_on_serving(harmful):
    async def run():
        replicas = Replicas("ab", minimum=2)
        suspect = asyncio.create_task(replicas.ask(harmful))
        while not replicas.dispatcher.waiting:
            await settled()
        with pytest.raises(Refusal, match="kept from the last"):
            await replicas.ask(harmful)
        assert (len(replicas.visited), suspect.done()) == (1, False)
        assert await replicas.ask() == b"012345"
        suspect.cancel()

    asyncio.run(asyncio.wait_for(run(), 30))


@pytest.mark.parametrize(
    ("fault", "host"),
    [("killed", "healthy"), ("unplugged", "healthy"), ("silent", "gone"), ("early unplugged", "gone")],
)
def test_a_request_that_cannot_be_the_cause_goes_straight_to_the_last_replica(fault, host):
    replicas = Replicas("ab", minimum=2, a=fault, b=None)
    replicas.host = host

    async def run():
        return [await replicas.ask() for _ in range(2)]

    assert asyncio.run(asyncio.wait_for(run(), 30)) == [b"012345"] * 2
    assert sum(replicas.dispatcher.failovers.values()) == 1
    assert not replicas.shared


def test_one_crash_does_not_bar_a_request_that_had_been_answered_before_nor_another_keys():
    async def run():
        replicas = Replicas("a")
        await replicas.ask(b"probe")
        for body, tenant in ((b"probe", ""), (b"new", "first")):
            replicas.queues, replicas.faults = (
                {body.decode(): AdmissionControl(1)},
                {body.decode(): "crashed"},
            )
            with pytest.raises(Refusal, match="no other to try"):
                await replicas.ask(body, tenant=tenant)
        replicas.queues["b"] = AdmissionControl(1)
        return await replicas.ask(b"probe"), await replicas.ask(b"new", tenant="second")

    assert asyncio.run(run()) == (b"012345",) * 2


def test_a_flood_is_refused_without_reaching_the_replica_even_as_its_first_traffic():
    async def run():
        replicas = Replicas("a")
        flood = [asyncio.create_task(replicas.ask(b"slow")) for _ in range(800)]
        while sum(each.done() for each in flood) < 800 - 65:
            await settled()
        replicas.gate.set()
        answers = await asyncio.gather(*flood, return_exceptions=True)
        assert Counter(getattr(each, "status", 200) for each in answers) == {200: 65, 429: 735}
        assert replicas.asked == 65

    asyncio.run(asyncio.wait_for(run(), 30))


def test_no_mixture_of_requests_takes_more_than_the_places_and_each_size_fits_an_empty_replica():
    chance, queue, held = random.Random(0), AdmissionControl(16), []
    for _ in range(2000):
        call = Call("POST", "/", [], b"", chance.choice([1, 1, 2, 11, 256, 2048]))
        assert AdmissionControl(16).admit(call).admitted
        if queue.admit(call).admitted:
            held.append(call)
        if held and chance.random() < 0.4:
            queue.release(held.pop(chance.randrange(len(held))))
        assert queue.held == sum(min(each.sequences, 12) for each in held) <= 80


def test_large_bodies_fill_only_their_own_tenants_share():
    queue, large = AdmissionControl(16), bytes(32 << 20)
    asked = [("a", large), ("a", large), ("a", large), ("a", b"small"), ("b", large)]
    admitted = [queue.admit(Call("POST", "/", [], body, tenant=tenant)).admitted for tenant, body in asked]
    assert admitted == [True, True, False, True, True]


def test_full_queues_refuse_at_once_and_a_client_that_leaves_makes_room():
    async def run():
        replicas = Replicas("ab")
        for queue in replicas.queues.values():
            queue.max_queue = 2
        held = [asyncio.create_task(replicas.ask(b"slow")) for _ in range(6)]
        await settled()
        assert [queue.held for queue in replicas.queues.values()] == [3, 3]
        with pytest.raises(Refusal) as refusal:
            await replicas.ask()
        assert refusal.value.status == 429
        held.pop().cancel()
        await settled()
        assert await replicas.ask() == b"012345"
        assert sum(queue.arrivals for queue in replicas.queues.values()) == 8, (
            "the policy must see the refusal"
        )
        replicas.gate.set()
        assert await asyncio.gather(*held) == [b"012345"] * 5

    asyncio.run(run())


def test_a_request_wakes_a_model_that_has_a_policy_and_only_so_many_wait(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_WAITING", 1)

    async def run():
        replicas = Replicas("", minimum=0)
        first = asyncio.create_task(replicas.ask())
        await settled()
        for refusing in (replicas, Replicas("")):
            with pytest.raises(Refusal, match="is starting"):
                await refusing.ask()
        assert replicas.wakes == 1
        replicas.queues["a"] = AdmissionControl(1)
        return await first

    assert asyncio.run(run()) == b"012345"


def event(name, text, index=0):
    chunk = {"id": name, "choices": [{"index": index, "text": text}]}
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


def test_the_replay_filter_drops_what_was_sent_and_keeps_the_old_id_without_touching_text():
    splice = ReplayFilter(event("old", "a") + event("old", "x", 1))
    lookalike = '"id":"new"'
    replayed = event("new", "x", 1) + event("new", lookalike, 1) + event("new", "a")
    assert splice.unsent(replayed) == event("old", lookalike, 1)


def test_a_replay_that_differs_from_what_was_sent_is_noticed():
    with pytest.raises(ReplayMismatch):
        ReplayFilter(event("old", "a")).unsent(event("new", "b"))


@pytest.mark.parametrize(
    ("status_at", "cpu_s", "frozen_at"),
    [
        pytest.param(lambda second: None, 0, 30, id="stopped"),
        pytest.param(lambda second: SchedulerStatus(0, True), 0, 30, id="answers, and schedules nothing"),
        pytest.param(lambda second: None, 1, 300, id="spins"),
        pytest.param(
            lambda second: None if second % 200 else SchedulerStatus(second, True), 1, None, id="slow steps"
        ),
        pytest.param(lambda second: SchedulerStatus(0, False), 0, None, id="idle"),
    ],
)
def test_only_an_engine_without_progress_is_frozen(status_at, cpu_s, frozen_at):
    detector = StallDetector()

    def is_frozen(second):
        detector.note(1, status_at(second), cpu_s)
        return detector.is_frozen(30)

    assert next(filter(is_frozen, range(1, 1000)), None) == frozen_at
