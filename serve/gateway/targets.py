"""A model's replicas, as a gateway sees them."""

import hashlib
import re
from collections.abc import AsyncGenerator

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from configs.fleet import Model
from configs.pool import pool_name
from serve.errors import Refusal
from serve.frames import Call, Frame, decode_frame, encode
from serve.pool.deployment import POOL_DEPLOYMENT
from serve.replicas import ASK_TIMEOUT_S, Replicas
from serve.reports import PoolReport

TARGET_DEPLOYMENT = "target"
POOL_TIMEOUT_S = ASK_TIMEOUT_S / 3  # A pool's report waits for no engine.


def application_name(model: str) -> str:
    """Serve puts the name in paths and ids, so odd characters give way to a digest."""
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,48}", model):
        return f"model-{model}"
    return f"model-{hashlib.sha256(model.encode()).hexdigest()[:12]}"


class Targets(Replicas):
    def __init__(self, model: Model) -> None:
        super().__init__(TARGET_DEPLOYMENT, application_name(model.name))
        self.model = model
        self._respond = self._handle.options(method_name="respond", stream=True)
        self._pool = Replicas(POOL_DEPLOYMENT, name) if (name := pool_name(model)) else None

    async def pool_reports(self) -> list[PoolReport] | None:
        return await self._pool.ask_all("report", POOL_TIMEOUT_S) if self._pool else None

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
