"""Sees a request through: finds it a replica with room, and another if that one is lost."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from autoscale.routing import Router
from configs.policy import Policy
from serve.errors import Refusal, Unreachable
from serve.frames import Call, Frame, Loss, decode_frame, encode
from serve.gateway import RANDOM_ROUTING
from serve.gateway.journal import current_visit
from serve.gateway.roster import Roster
from serve.gateway.silence import Listening
from serve.gateway.suspicion import Suspicion
from serve.transcript import Transcript

MAX_WAITING = 1024
MAX_WAITING_BYTES = 512 << 20
LEAST_WAIT_S = 600
LOOK_PERIOD_S = 0.1
LOOKS_IN_A_BEAT = 100
KNOCK_PERIOD_S = 2.0
PROBATION_S = 2.0

_STILL_HERE = Frame(b": waiting for a replica\n\n")


@dataclass
class _Journey:
    call: Call
    transcript: Transcript = field(default_factory=Transcript)
    suspicion: Suspicion = field(default_factory=Suspicion)
    full: set[str] = field(default_factory=set)
    started: bool = False
    ended: bool = False


class Dispatcher:
    def __init__(
        self,
        name: str,
        listed: Callable[[], Collection[str]],
        stream: Callable[[str, bytes], AsyncGenerator[bytes, None]],
        knock: Callable[[], Awaitable[None]],
    ) -> None:
        """`stream` sends a call to one of the `listed` replicas. `knock` asks the policy for one."""
        self._name, self._stream, self._knock = name, stream, knock
        self.policy: Policy | None = None
        self.roster = Roster(listed)
        self.failovers = Counter(dict.fromkeys(("retried", "resumed", "failed"), 0))
        self.waiting = 0
        self._router = Router()
        self._waiting_bytes = self._refused = 0
        self._knocked_s = self._probation_ends_s = 0.0

    async def respond(self, call: Call) -> AsyncGenerator[Frame, None]:
        journey = _Journey(call)
        try:
            while not journey.ended:
                replica = self._choose(journey)
                leg = self._attempt(journey, replica) if replica else self._wait(journey)
                async with contextlib.aclosing(leg) as frames:
                    async for frame in frames:
                        yield frame
        except Refusal:
            self.failovers["failed"] += journey.call.is_retry
            raise
        if journey.call.is_retry:
            self.failovers["resumed" if journey.call.transcript else "retried"] += 1

    def _may_go(self, journey: _Journey) -> bool:
        """Suspects go one at a time, and never to a model's last replica."""
        if journey.suspicion.is_suspect:
            return len(self.roster.well()) > 1 and time.monotonic() > self._probation_ends_s
        return bool(self.roster.well())

    def _choose(self, journey: _Journey) -> str | None:
        if not self._may_go(journey):
            return None
        call, roster = journey.call, self.roster
        loads = {
            replica: roster.load(replica)
            for replica in roster.well()
            if call.is_retry or (replica not in journey.full and roster.has_room(replica, call.sequences))
        }
        if not loads:
            self._refused += call.sequences
            raise Refusal(429, f"every replica of {self._name} has a full queue; try again shortly")
        return (
            random.choice([*loads])
            if RANDOM_ROUTING in call.headers
            else self._router.choose(call.prefix, loads)
        )

    async def _attempt(self, journey: _Journey, replica: str) -> AsyncGenerator[Frame, None]:
        call, suspicion, roster = journey.call, journey.suspicion, self.roster
        encoded_call, self._refused = encode(replace(call, prefix=None, refused=self._refused)), 0
        began_s, counted = time.monotonic(), call.sequences
        loss: Loss = "absent"
        if suspicion.is_suspect:
            self._probation_ends_s = began_s + PROBATION_S
        roster.count(replica, counted)
        try:
            async with contextlib.aclosing(self._stream(replica, encoded_call)) as stream:
                with Listening(stream) as listening:
                    while not journey.ended:
                        frame = decode_frame(encoded := await listening.next())
                        if frame.lost:
                            loss = frame.lost
                            roster.shun(replica, for_good=True)
                            break
                        if frame.admission and not frame.admission.admitted:
                            roster.count(replica, -counted)
                            counted = 0
                            roster.heard(replica, frame.admission)
                            journey.full.add(replica)
                            return
                        if frame.admission:
                            loss = "killed"
                            roster.heard(replica, frame.admission)
                            self._router.record(call.prefix, replica)
                            current_visit.get().replicas.append(replica)
                        elif frame.body or frame.last or frame.status:
                            if suspicion.deaths and (frame.tokens or frame.last):
                                self._probation_ends_s *= not suspicion.is_suspect
                                suspicion.clear()
                            yield _passed_on(journey, frame, encoded)
        except Unreachable:
            roster.shun(replica, for_good=False)
        finally:
            roster.count(replica, -counted)
        if not journey.ended:
            if suspicion.is_suspect and time.monotonic() > began_s + PROBATION_S:
                suspicion.clear()  # An answer that is not streamed has no other way to show that it ran.
            self._prepare_retry(journey, loss)

    def _prepare_retry(self, journey: _Journey, loss: Loss) -> None:
        packs = journey.transcript.packed()
        journey.call = replace(journey.call, is_retry=journey.call.is_retry or loss != "absent")
        if packs is None:
            raise Refusal(503, "the replica was lost, and the stream is too long to resume")
        journey.call = replace(journey.call, transcript=packs)
        least = self.policy.min_replicas if self.policy else 1
        journey.suspicion.note(loss, max(least, len(self.roster.well()) + 1))

    async def _wait(self, journey: _Journey) -> AsyncGenerator[Frame, None]:
        """For a replica. Only a model with a policy keeps new requests waiting."""
        call, unavailable = journey.call, f"the model {self._name} is starting; try again shortly"
        has_room = self.waiting < MAX_WAITING and self._waiting_bytes < MAX_WAITING_BYTES
        if not (call.is_retry or (self.policy and has_room and call.method == "POST")):
            raise Refusal(503, unavailable)
        patience_s = max(LEAST_WAIT_S, 3 * self.policy.replica_start_s if self.policy else 0)
        self.waiting += 1
        self._waiting_bytes += len(call.body)
        try:
            for looks in itertools.count(1):
                if self._may_go(journey):
                    return
                if looks * LOOK_PERIOD_S > patience_s:
                    raise Refusal(503, unavailable)
                if time.monotonic() > self._knocked_s + KNOCK_PERIOD_S:
                    self._knocked_s = time.monotonic()
                    await self._knock()
                if journey.started and not looks % LOOKS_IN_A_BEAT:
                    yield _STILL_HERE  # Or a proxy on the way would close the connection.
                await asyncio.sleep(LOOK_PERIOD_S)
        finally:
            self.waiting -= 1
            self._waiting_bytes -= len(call.body)


def _passed_on(journey: _Journey, frame: Frame, encoded: bytes) -> Frame:
    if frame.status and journey.started:
        if frame.status != 200:
            cause = msgspec.json.decode(frame.body)["error"]["message"]
            raise Refusal(503, f"the replica was lost, and the stream could not be resumed: {cause}")
        frame = replace(frame, status=None)
    journey.started, journey.ended = True, frame.last
    journey.transcript.add(encoded)
    return frame
