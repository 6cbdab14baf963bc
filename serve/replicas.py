"""The replicas of one Serve deployment, as another deployment sees them."""

import asyncio
import contextlib
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

ASK_TIMEOUT_S = 3.0


class Replicas:
    def __init__(self, deployment: str, application: str) -> None:
        # gRPC takes a third of the CPU time per frame that Ray's object references do.
        self._handle = serve.get_deployment_handle(deployment, application, _check_exists=False).options(
            _by_reference=False
        )

    @property
    def available(self) -> bool:
        """Whether Serve lists a running replica. Without one, a handle would hold a request for ever."""
        router = self._handle._router._asyncio_router.request_router
        return bool(router and router.curr_replicas)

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
