"""Routes a request to a replica that has room, and fails over to another if that one is lost."""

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
from serve.gateway.access_log import current_record
from serve.gateway.failover.blame import FailureHistory, HostState, is_to_blame
from serve.gateway.failover.heartbeat import HeartbeatTimeout
from serve.gateway.failover.quarantine import QUARANTINE_S, Quarantine, Verdict, fingerprint_of
from serve.gateway.replica_tracker import ReplicaTracker
from serve.protocol.endpoint import RANDOM_ROUTING
from serve.protocol.errors import Refusal, Stalled, Unreachable
from serve.protocol.frames import Call, Frame, Loss, decode_frame, encode
from serve.protocol.transcript import Transcript

MAX_WAITING = 1024
MAX_WAITING_BYTES = 512 << 20
MIN_WAIT_S = 600
POLL_PERIOD_S = 0.1
POLLS_PER_KEEP_ALIVE = 100
WAKE_PERIOD_S = 2.0
PROBATION_S = 2.0  # After a suspect request is sent, the next waits this long or until it generates.

_KEEP_ALIVE = Frame(b": waiting for a replica\n\n")


class ModelReplicas(Protocol):
    """What a dispatcher needs from the cluster. `ModelHandle` implements it with Ray Serve."""

    def listed(self) -> Collection[str]: ...

    def call(self, replica: str, encoded_call: bytes) -> AsyncGenerator[bytes, None]: ...

    async def wake(self) -> None:
        """Ask the autoscaler to start a replica."""

    async def host_state(self, replica: str) -> HostState: ...

    def share(self, fingerprint: bytes, verdict: Verdict) -> None:
        """Tell the other gateways of a quarantine verdict."""


@dataclass
class _Request:
    """The state of one request, across all of its attempts."""

    call: Call
    fingerprint: bytes
    transcript: Transcript = field(default_factory=Transcript)
    failures: FailureHistory = field(default_factory=FailureHistory)
    full: set[str] = field(default_factory=set)
    """Replicas that refused it because their queue was full."""
    started: bool = False
    """The client has been sent the response's status."""
    ended: bool = False


@dataclass
class _Attempt:
    replica: str
    loss: Loss = "absent"
    is_generating: bool = False
    was_alone: bool = False
    """The replica held no other request when it admitted this one."""


class Dispatcher:
    def __init__(self, name: str, replicas: ModelReplicas) -> None:
        self._name, self._replicas = name, replicas
        self.policy: Policy | None = None
        self.tracker = ReplicaTracker(replicas.listed)
        self.quarantine = Quarantine(replicas.share)
        self.failovers = Counter(dict.fromkeys(("retried", "resumed", "failed"), 0))
        self.waiting = 0
        self.overloaded_s = 0.0
        """When a request was last refused because every queue was full."""
        self._router = Router()
        self._waiting_bytes = self._refused = 0
        self._woken_s = self._probation_ends_s = 0.0

    async def dispatch(self, call: Call) -> AsyncGenerator[Frame, None]:
        """Yields the response's frames. Raises `Refusal` if no replica can finish it."""
        request = _Request(call, fingerprint_of(call))
        try:
            while not request.ended:
                if not request.call.is_retry:
                    self._apply_quarantine(request)
                replica = self._choose_replica(request)
                frames = self._attempt(request, replica) if replica else self._wait_for_replica(request)
                async with contextlib.aclosing(frames):
                    async for frame in frames:
                        yield frame
        except Refusal:
            if request.call.is_retry:
                self.failovers["failed"] += 1
            raise
        self.quarantine.record_success(request.fingerprint)
        if request.call.is_retry:
            self.failovers["resumed" if request.call.transcript else "retried"] += 1

    def _apply_quarantine(self, request: _Request) -> None:
        """Refuses a request that has harmed a replica before, or marks it as a suspect."""
        verdict = self.quarantine.verdict(request.fingerprint)
        if verdict is Verdict.CLEAR:
            request.failures.clear()
            return
        healthy = len(self.tracker.healthy())
        cause = "this same request was in a replica that failed"
        has_spare = max(self._min_replicas, healthy) > 1
        if verdict is Verdict.POISON or (verdict is Verdict.SUSPECT and not has_spare):
            raise Refusal(400, f"{cause}, so it is refused for {QUARANTINE_S // 60} minutes; change it")
        if verdict is Verdict.SUSPECT and healthy < 2:
            raise Refusal(503, f"{cause}, so it is kept from the last one; try again when another is back")
        request.failures.is_suspect = has_spare

    @property
    def _min_replicas(self) -> int:
        return self.policy.min_replicas if self.policy else 1

    def _has_candidate(self, request: _Request) -> bool:
        """Whether a replica may take it. Suspects go one at a time, and never to the last replica."""
        if request.failures.is_suspect:
            return len(self.tracker.healthy()) > 1 and time.monotonic() > self._probation_ends_s
        return bool(self.tracker.healthy())

    def _choose_replica(self, request: _Request) -> str | None:
        """None if the request has to wait. Raises 429 if every queue is full."""
        if not self._has_candidate(request):
            return None
        call, tracker, healthy = request.call, self.tracker, self.tracker.healthy()
        loads = {
            replica: tracker.load(replica, call)
            for replica in healthy
            if call.is_retry or (replica not in request.full and tracker.has_room(replica, call))
        }
        if loads and RANDOM_ROUTING in call.headers:
            return random.choice([*loads])
        if loads:
            return self._router.choose(call.prefix, loads)
        if not all(map(tracker.knows_capacity, healthy)):
            return None
        if call.is_batch:  # It takes what is spare, so it is no load for the scaling policy.
            current_record.get().is_throttled = True
            raise Refusal(429, f"{self._name} has no spare room for a batch key; try again shortly")
        self._refused += call.sequences
        self.overloaded_s = time.monotonic()
        raise Refusal(429, f"every replica of {self._name} has a full queue; try again shortly")

    async def _attempt(self, request: _Request, replica: str) -> AsyncGenerator[Frame, None]:
        """Streams from one replica, until the response ends, the replica refuses it, or it is lost."""
        call, tracker, attempt = request.call, self.tracker, _Attempt(replica)
        record = current_record.get()
        sent = record.trace.attempt(replica, call) if record.trace else call
        encoded_call = encode(replace(sent, prefix=None, refused=self._refused))
        self._refused = 0
        if request.failures.is_suspect:
            self._probation_ends_s = time.monotonic() + PROBATION_S
        try:
            async with contextlib.aclosing(self._replicas.call(replica, encoded_call)) as stream:
                with tracker.in_flight(replica, call) as on_admission, HeartbeatTimeout(stream) as timeout:
                    while not request.ended:
                        encoded = await timeout.next_frame()
                        frame = decode_frame(encoded)
                        if frame.lost:
                            attempt.loss = frame.lost
                            tracker.eject(replica, permanently=True)
                            break
                        if frame.admission:
                            on_admission(frame.admission)
                            if not frame.admission.admitted:
                                request.full.add(replica)
                                return
                            attempt.loss = "killed"  # If the connection breaks from here on.
                            attempt.was_alone = frame.admission.held <= call.sequences
                            self._router.record(call.prefix, replica)
                            record.admitted_by(replica)
                        if frame.usage:
                            record.count(frame.usage)
                        if frame.tokens or (frame.usage and not request.started):
                            attempt.is_generating = True
                            self._end_probation(request)
                        if frame.body or frame.last or frame.status:
                            yield _record_frame(request, frame, encoded)
                        elif request.started:
                            yield frame  # A heartbeat, which lets `pad_under_overload` run.
        except Unreachable as error:
            if isinstance(error, Stalled):
                attempt.loss = "stalled"
            tracker.eject(replica, permanently=False)
        if not request.ended:
            if record.trace:
                record.trace.lost(attempt.loss)
            await self._prepare_retry(request, attempt)

    def _end_probation(self, request: _Request) -> None:
        if request.failures.is_suspect:
            self._probation_ends_s = 0.0
            request.failures.clear()

    async def _prepare_retry(self, request: _Request, attempt: _Attempt) -> None:
        """Assigns blame for a lost replica, and attaches the transcript. Raises if there is no retry."""
        loss, failures = attempt.loss, request.failures
        host: HostState = "healthy"
        if loss in ("killed", "stalled"):
            host = await self._replicas.host_state(attempt.replica)
        is_blamed = request.call.method == "POST" and is_to_blame(loss, host, attempt.is_generating)
        failures.record(loss, is_blamed)
        if is_blamed:
            is_likely = attempt.was_alone or not attempt.is_generating
            self.quarantine.blame(request.fingerprint, is_likely, failures.is_poison)
        if loss != "absent":
            request.call = replace(request.call, is_retry=True)
        failures.check_may_retry(max(self._min_replicas, len(self.tracker.healthy()) + 1))
        if (packs := request.transcript.packed()) is None:
            raise Refusal(503, "the replica was lost, and the stream is too long to resume")
        request.call = replace(request.call, transcript=packs)

    async def _wait_for_replica(self, request: _Request) -> AsyncGenerator[Frame, None]:
        """A retry always waits. A new request waits only if the model autoscales; otherwise it gets 503."""
        if self._has_candidate(request):  # A new replica is about to report its capacity.
            await asyncio.sleep(POLL_PERIOD_S)
            return
        call, unavailable = request.call, f"the model {self._name} is starting; try again shortly"
        share = 0.5 if call.is_batch else 1
        has_room = self.waiting < share * MAX_WAITING and self._waiting_bytes < share * MAX_WAITING_BYTES
        may_wait = call.is_retry or (self.policy and has_room and call.method == "POST")
        if not may_wait:
            raise Refusal(503, unavailable)
        timeout_s = max(MIN_WAIT_S, 3 * self.policy.replica_start_s if self.policy else 0)
        self.waiting += 1
        self._waiting_bytes += len(call.body)
        try:
            for polls in itertools.count(1):
                if self._has_candidate(request):
                    return
                if polls * POLL_PERIOD_S > timeout_s:
                    raise Refusal(503, unavailable)
                if time.monotonic() > self._woken_s + WAKE_PERIOD_S:
                    self._woken_s = time.monotonic()
                    await self._replicas.wake()
                if request.started and polls % POLLS_PER_KEEP_ALIVE == 0:
                    yield _KEEP_ALIVE  # Otherwise a proxy would close the idle connection.
                await asyncio.sleep(POLL_PERIOD_S)
        finally:
            self.waiting -= 1
            self._waiting_bytes -= len(call.body)


def _record_frame(request: _Request, frame: Frame, encoded: bytes) -> Frame:
    """Adds a frame to the transcript, and returns it for the client, which must not get a second status."""
    if frame.status and request.started:
        if frame.status != 200:
            cause = msgspec.json.decode(frame.body)["error"]["message"]
            raise Refusal(503, f"the replica was lost, and the stream could not be resumed: {cause}")
        frame = replace(frame, status=None)
    request.started, request.ended = True, frame.last
    request.transcript.add(encoded)
    return frame
