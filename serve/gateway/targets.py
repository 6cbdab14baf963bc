"""A model's replicas, as a gateway sees them."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from configs.fleet import Model
from serve.errors import Refusal
from serve.frames import Call, Frame, decode_frame, encode

TARGET_DEPLOYMENT = "target"
ASK_TIMEOUT_S = 3.0


def application_name(model: str) -> str:
    """Serve puts the name in paths and ids, so odd characters give way to a digest."""
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,48}", model):
        return f"model-{model}"
    return f"model-{hashlib.sha256(model.encode()).hexdigest()[:12]}"


class Targets:
    def __init__(self, model: Model) -> None:
        self.model = model
        # gRPC takes a third of the CPU time per frame that Ray's object references do.
        self._handle = serve.get_deployment_handle(
            TARGET_DEPLOYMENT, application_name(model.name), _check_exists=False
        ).options(_by_reference=False)
        self._respond = self._handle.options(method_name="respond", stream=True)

    @property
    def available(self) -> bool:
        """Whether Serve lists a running replica. Without one, a handle would hold a request for ever."""
        router = self._handle._router._asyncio_router.request_router
        return bool(router and router.curr_replicas)

    async def respond(self, call: Call) -> AsyncGenerator[Frame, None]:
        if not self.available:
            raise Refusal(503, f"the model {self.model.name} is starting; try again shortly")
        response = self._respond.remote(encode(call))
        finished = False
        try:
            async for encoded in response:
                frame = decode_frame(encoded)
                finished = frame.last
                yield frame
        except (RayError, RayServeException) as error:
            if not finished:
                raise Refusal(503, f"a replica of {self.model.name} stopped while answering") from error
        finally:
            if not finished:
                response.cancel()

    async def ask_all(self, method: str, timeout_s: float = ASK_TIMEOUT_S) -> list[Any]:
        """Call a method on every replica, and return the answers of those that gave one in time."""
        if self.available:
            with contextlib.suppress(RayError, RayServeException):
                # A broadcast has one deadline for all, and one stuck replica must not silence the rest.
                pending = await self._handle.broadcast(method)._fetch_replica_results_async()
                waits = (asyncio.wait_for(result.get_async(), timeout_s) for result in pending)
                answers = await asyncio.gather(*waits, return_exceptions=True)
                return [answer for answer in answers if not isinstance(answer, BaseException)]
        return []
