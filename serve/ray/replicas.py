"""The replicas of one Serve deployment, as another deployment sees them.

Serve keeps the list, also while its controller is down. We choose among them ourselves, because its routers
cannot be told to avoid one, and hold a request for ever when there is none.
"""

import asyncio
from collections.abc import AsyncGenerator, Container, Sequence
from typing import Any

import grpc
from ray.exceptions import RayError
from ray.serve._private.request_router import PendingRequest
from ray.serve.exceptions import RayServeException

from serve.protocol.errors import Unreachable
from serve.ray.deployments import unchecked_handle

ASK_TIMEOUT_S = 3.0
_FAILURES = (RayError, RayServeException, grpc.RpcError)


class Replicas:
    def __init__(self, deployment: str, application: str) -> None:
        # gRPC takes a third of the CPU time per frame that Ray's object references do.
        self._handle = unchecked_handle(application, deployment).options(_by_reference=False)
        self.application = application

    @property
    def nodes(self) -> dict[str, str]:
        """The id of each running replica, with its node's address."""
        return {name: replica._replica_info.node_ip for name, replica in self._running().items()}

    @property
    def available(self) -> bool:
        return bool(self._running())

    async def ask(self, replica: str, method: str, timeout_s: float, *arguments: object) -> Any:
        try:
            return await asyncio.wait_for(
                self._send(replica, method, False, *arguments).get_async(), timeout_s
            )
        except (*_FAILURES, TimeoutError) as error:
            raise Unreachable from error

    async def ask_all(
        self,
        method: str,
        timeout_s: float = ASK_TIMEOUT_S,
        nodes: Container[str] | None = None,
        arguments: Sequence[object] = (),
    ) -> list[Any]:
        """Call a method on every replica, or those on `nodes`, and return the answers that came in time."""
        replicas = [replica for replica, node in self.nodes.items() if nodes is None or node in nodes]
        asked = [self.ask(replica, method, timeout_s, *arguments) for replica in replicas]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def stream(self, replica: str, method: str, argument: bytes) -> AsyncGenerator[bytes, None]:
        try:
            result = self._send(replica, method, True, argument)
            try:
                async for item in result:
                    yield item
            finally:
                result.cancel()
        except _FAILURES as error:
            raise Unreachable from error

    def _running(self) -> dict[str, Any]:
        router = self._handle._router._asyncio_router.request_router
        return {each.unique_id: replica for each, replica in router.curr_replicas.items()} if router else {}

    def _send(self, replica: str, method: str, stream: bool, *arguments: object) -> Any:
        running = self._running().get(replica)
        if not running:
            raise Unreachable
        _, metadata = self._handle.options(method_name=method, stream=stream)._init_router_and_get_metadata()
        request = PendingRequest(args=list(arguments), kwargs={}, metadata=metadata)
        return running.try_send_request(request, with_rejection=False)
