"""The real gateway and a real engine in one process, with a link between them that breaks on request.

One engine plays every replica, so a stream can be cut at any place without waiting for a restart.
`x-cut: 3,5` breaks a request's first attempt after 3 frames with tokens, and its second after 5 more.
"""

import asyncio
import contextlib
import itertools
import os
import sys

from cluster.bench.servers import started
from configs.models.resolution import resolved
from configs.schema.fleet import Model
from configs.schema.keys import Key, digest
from serve.engine.options import engine_environment, engine_options
from serve.gateway.auth import Keyring
from serve.gateway.dispatch import Dispatcher
from serve.gateway.server import Server, listen
from serve.protocol.endpoint import Listener
from serve.protocol.errors import Unreachable
from serve.protocol.frames import decode_call, decode_frame
from serve.protocol.transcript import unpack_transcript
from serve.replica.admission import AdmissionControl, admit_and_run
from tests.endpoint import endpoint_of
from tests.serve.gateway.stand_ins import routes_of

KEYS = [Key(name, digest(name.encode())) for name in ("ours", "neighbours")]
KEYS.append(Key("nightly", digest(b"nightly"), priority="batch"))


@contextlib.contextmanager
def cutting(model):
    model = resolved(Model.model_validate(model))
    command = [sys.executable, "-m", __name__, model.model_dump_json(exclude_none=True)]
    env = engine_environment(model) | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_API_KEY": "the gateway's business"}
    with started("the engine", command, env) as server:
        endpoint = endpoint_of(server, model.name)
        endpoint.http.headers.update({"x-api-key": "ours", "content-type": "application/json"})
        yield endpoint


class OneEngine:
    available, tracer = True, None

    def __init__(self, model, engine):
        self.model, self._engine, self._admission = model, engine, AdmissionControl(engine.batch)
        self._names = map(str, itertools.count())
        self._listed = {next(self._names)}
        self.request = Dispatcher(model.name, self).dispatch

    def listed(self):
        return self._listed

    async def host_state(self, replica):
        return "gone"

    def share(self, request, verdict):
        """There is no other gateway."""

    async def call(self, replica, encoded):
        call = decode_call(encoded)
        cuts = itertools.accumulate(map(int, dict(call.headers).get(b"x-cut", b"-1").split(b",")))
        sent = sum(bool(frame.tokens) for frame in unpack_transcript(call.transcript))
        cut = next((cut for cut in cuts if cut > sent or (cut == sent and not call.is_retry)), None)
        async with contextlib.aclosing(admit_and_run(self._engine, self._admission, encoded)) as frames:
            async for frame in frames:
                yield frame
                if (sent := sent + bool(decode_frame(frame).tokens)) == cut:
                    self._listed = {next(self._names)}
                    raise Unreachable


async def main(model, port):
    from serve.engine.api.server import Engine

    engine = await Engine.start(engine_options(model))
    await engine.steer(model.speculation.k, model.speculation.looks_up, model.speculation.memory)
    listener = Listener("127.0.0.1", port)
    app = routes_of({model.name: OneEngine(model, engine)}).app(Keyring(KEYS))
    await Server(app, listener).serve([listen(listener)])


if __name__ == "__main__":
    import logging

    from serve.gateway import access_log

    access_log.logger.addHandler(logging.StreamHandler())
    access_log.logger.setLevel(logging.INFO)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    asyncio.run(main(Model.model_validate_json(sys.argv[1]), int(sys.argv[-1])))
