"""Sees a request through: finds it a replica with room, and another if that one is lost."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
from msgspec.structs import replace

from autoscale.routing import Router
from configs.schema.policy import Policy
from serve.gateway import RANDOM_ROUTING
from serve.gateway.access_log import current_visit
from serve.gateway.quarantine import QUARANTINE_S, Quarantine, Standing, fingerprint
from serve.gateway.roster import Roster
from serve.gateway.silence import Listening
from serve.gateway.suspicion import HostState, Suspicion, is_to_blame
from serve.protocol.errors import Refusal, Stalled, Unreachable
from serve.protocol.frames import Call, Frame, Loss, decode_frame, encode
from serve.protocol.transcript import Transcript

MAX_WAITING = 1024
MAX_WAITING_BYTES = 512 << 20
LEAST_WAIT_S = 600
LOOK_PERIOD_S = 0.1
LOOKS_IN_A_BEAT = 100
KNOCK_PERIOD_S = 2.0
PROBATION_S = 2.0

_STILL_HERE = Frame(b": waiting for a replica\n\n")


class ModelReplicas(Protocol):
    def listed(self) -> Collection[str]: ...

    def call(self, replica: str, encoded_call: bytes) -> AsyncGenerator[bytes, None]: ...

    async def knock(self) -> None:
        """Ask the policy for a replica."""

    async def host_state(self, replica: str) -> HostState: ...

    def share(self, request: bytes, standing: Standing) -> None:
        """Tell the other gateways."""


@dataclass
class _Journey:
    call: Call
    fingerprint: bytes
    transcript: Transcript = field(default_factory=Transcript)
    suspicion: Suspicion = field(default_factory=Suspicion)
    full: set[str] = field(default_factory=set)
    started: bool = False
    ended: bool = False


@dataclass
class _Attempt:
    replica: str
    loss: Loss = "absent"
    is_generating: bool = False
    was_alone: bool = False


class Dispatcher:
    def __init__(self, name: str, replicas: ModelReplicas) -> None:
        self._name, self._replicas = name, replicas
        self.policy: Policy | None = None
        self.roster = Roster(replicas.listed)
        self.quarantine = Quarantine(replicas.share)
        self.failovers = Counter(dict.fromkeys(("retried", "resumed", "failed"), 0))
        self.waiting = 0
        self.overloaded_s = 0.0
        """When a request was last refused for want of room."""
        self._router = Router()
        self._waiting_bytes = self._refused = 0
        self._knocked_s = self._probation_ends_s = 0.0

    async def respond(self, call: Call) -> AsyncGenerator[Frame, None]:
        journey = _Journey(call, fingerprint(call))
        try:
            while not journey.ended:
                if not journey.call.is_retry:
                    self._apply_quarantine(journey)
                replica = self._choose(journey)
                leg = self._attempt(journey, _Attempt(replica)) if replica else self._wait(journey)
                async with contextlib.aclosing(leg) as frames:
                    async for frame in frames:
                        yield frame
        except Refusal:
            self.failovers["failed"] += journey.call.is_retry
            raise
        self.quarantine.answered(journey.fingerprint)
        if journey.call.is_retry:
            self.failovers["resumed" if journey.call.transcript else "retried"] += 1

    def _apply_quarantine(self, journey: _Journey) -> None:
        standing = self.quarantine.standing(journey.fingerprint)
        if standing is Standing.CLEAR:
            journey.suspicion.clear()
            return
        well, cause = len(self.roster.well()), "this same request was in a replica that failed"
        has_spare = max(self._least_replicas, well) > 1
        if standing is Standing.DEADLY or (standing is Standing.SUSPECT and not has_spare):
            raise Refusal(400, f"{cause}, so it is refused for {QUARANTINE_S // 60} minutes; change it")
        if standing is Standing.SUSPECT and well < 2:
            raise Refusal(503, f"{cause}, so it is kept from the last one; try again when another is back")
        journey.suspicion.is_suspect = has_spare

    @property
    def _least_replicas(self) -> int:
        return self.policy.min_replicas if self.policy else 1

    def _may_go(self, journey: _Journey) -> bool:
        """Suspects go one at a time, and never to a model's last replica."""
        if journey.suspicion.is_suspect:
            return len(self.roster.well()) > 1 and time.monotonic() > self._probation_ends_s
        return bool(self.roster.well())

    def _choose(self, journey: _Journey) -> str | None:
        """None if it has to wait."""
        if not self._may_go(journey):
            return None
        call, roster, well = journey.call, self.roster, self.roster.well()
        loads = {
            replica: roster.load(replica)
            for replica in well
            if call.is_retry or (replica not in journey.full and roster.has_room(replica, call))
        }
        if loads and RANDOM_ROUTING in call.headers:
            return random.choice([*loads])
        if loads:
            return self._router.choose(call.prefix, loads)
        if not all(map(roster.has_answered, well)):
            return None
        self._refused += call.sequences
        self.overloaded_s = time.monotonic()
        raise Refusal(429, f"every replica of {self._name} has a full queue; try again shortly")

    async def _attempt(self, journey: _Journey, attempt: _Attempt) -> AsyncGenerator[Frame, None]:
        call, replica, roster = journey.call, attempt.replica, self.roster
        encoded_call, self._refused = encode(replace(call, prefix=None, refused=self._refused)), 0
        if journey.suspicion.is_suspect:
            self._probation_ends_s = time.monotonic() + PROBATION_S
        try:
            async with contextlib.aclosing(self._replicas.call(replica, encoded_call)) as stream:
                with roster.holding(replica, call) as heard, Listening(stream) as listening:
                    while not journey.ended:
                        frame = decode_frame(encoded := await listening.next())
                        if frame.lost:
                            attempt.loss = frame.lost
                            roster.shun(replica, for_good=True)
                            break
                        if frame.admission:
                            heard(frame.admission)
                            if not frame.admission.admitted:
                                journey.full.add(replica)
                                return
                            attempt.loss = "killed"
                            attempt.was_alone = frame.admission.held <= call.sequences
                            self._router.record(call.prefix, replica)
                            current_visit.get().replicas.append(replica)
                        if frame.is_generating or frame.tokens:
                            attempt.is_generating = True
                            self._end_probation(journey)
                        if frame.body or frame.last or frame.status:
                            yield _passed_on(journey, frame, encoded)
                        elif journey.started:
                            yield frame
        except Unreachable as error:
            attempt.loss = "stalled" if isinstance(error, Stalled) else attempt.loss
            roster.shun(replica, for_good=False)
        if not journey.ended:
            await self._prepare_retry(journey, attempt)

    def _end_probation(self, journey: _Journey) -> None:
        if journey.suspicion.is_suspect:
            self._probation_ends_s = 0.0
            journey.suspicion.clear()

    async def _prepare_retry(self, journey: _Journey, attempt: _Attempt) -> None:
        loss, suspicion = attempt.loss, journey.suspicion
        host = await self._replicas.host_state(attempt.replica) if loss in ("killed", "stalled") else "well"
        is_blamed = journey.call.method == "POST" and is_to_blame(loss, host, attempt.is_generating)
        suspicion.note(loss, is_blamed)
        if is_blamed:
            is_likely = attempt.was_alone or not attempt.is_generating
            self.quarantine.blame(journey.fingerprint, is_likely, suspicion.is_deadly)
        journey.call = replace(journey.call, is_retry=journey.call.is_retry or loss != "absent")
        suspicion.check(max(self._least_replicas, len(self.roster.well()) + 1))
        if (packs := journey.transcript.packed()) is None:
            raise Refusal(503, "the replica was lost, and the stream is too long to resume")
        journey.call = replace(journey.call, transcript=packs)

    async def _wait(self, journey: _Journey) -> AsyncGenerator[Frame, None]:
        """For a replica. Only a model with a policy keeps new requests waiting."""
        if self._may_go(journey):  # A new replica is about to say how much room it has.
            await asyncio.sleep(LOOK_PERIOD_S)
            return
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
                    await self._replicas.knock()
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
