"""Admits a call if the replica has room, and runs it on the engine."""

import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from serve.protocol.admission import MIN_DEFAULT_QUEUE, Occupancy, sequences_at_once
from serve.protocol.asgi import AsgiRequest, EngineLost
from serve.protocol.frames import Admission, Call, Capacity, Frame, decode_call, encode

if TYPE_CHECKING:
    from serve.engine.api.server import Engine


class AdmissionControl:
    """Bounds the sequences that a replica runs and queues."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._occupancy = Occupancy()
        self.max_queue: int | None = None
        self.arrivals = 0
        """Interactive sequences since the start, including those that a gateway refused."""

    @property
    def held(self) -> int:
        return self._occupancy.slots

    @property
    def held_by_interactive(self) -> int:
        return self._occupancy.interactive_slots

    @property
    def capacity(self) -> Capacity:
        queue = max(2 * self._batch, MIN_DEFAULT_QUEUE) if self.max_queue is None else self.max_queue
        return Capacity(self._batch + queue, sequences_at_once(self._batch))

    def admit(self, call: Call) -> Admission:
        capacity = self.capacity
        admitted = call.is_retry or self._occupancy.has_room(call, capacity)
        self.arrivals += call.refused
        if admitted:
            self._occupancy.add(call, capacity.slots_for(call))
            self.arrivals += 0 if call.is_batch else call.sequences
        return Admission(admitted, self.held, capacity, self.held - self.held_by_interactive)

    def release(self, call: Call) -> None:
        self._occupancy.remove(call, self.capacity.slots_for(call))


async def admit_and_run(
    engine: "Engine", control: AdmissionControl, encoded_call: bytes
) -> AsyncGenerator[bytes, None]:
    """Yields encoded frames: the admission decision, then the response, then `lost` if the engine dies."""
    if engine.is_dead:
        yield encode(Frame(b"", lost="absent"))
        return
    call = decode_call(encoded_call)
    admission = control.admit(call)
    started = False
    try:
        yield encode(Frame(b"", admission=admission))
        if admission.admitted:
            asgi_request = AsgiRequest(call, on_end=lambda: control.release(call))
            started = True
            async with contextlib.aclosing(asgi_request.frames(engine.app)) as frames:
                async for frame in frames:
                    yield encode(frame)
    except EngineLost:
        yield encode(Frame(b"", lost=await engine.loss()))
    finally:
        if admission.admitted and not started:  # The client left before `on_end` could take over.
            control.release(call)
