"""Gateways in one process, with no Ray between them."""

import asyncio
import functools
import json
import os
import pickle
import uuid
from pathlib import Path

import httpx

from configs.schema.fleet import Model
from configs.schema.keys import Key, digest
from serve.gateway.access_log import current_record
from serve.gateway.auth import Keyring
from serve.gateway.gateways import Gateways
from serve.gateway.routes import Routes
from serve.protocol.errors import Refusal, Unreachable
from serve.protocol.frames import Frame, Usage


def routes_of(models, gateways=None, folder=None):
    folder = folder or Path(os.environ["SPECFLEET_USAGE_DIR"], uuid.uuid4().hex)
    return Routes(models, gateways or Gateways(), folder / "usage.sqlite", folder)


class Deployment:
    """A gateway's node is its name's first letter. A dead one stays listed for a while, as in Serve."""

    def __init__(self, *names):
        self.gateways, self.dead = {}, set()
        for name in names:
            self.add(name)

    def add(self, name):
        self.gateways[name] = Gateways(name, self)
        return self.gateways[name]

    @property
    def nodes(self):
        return {name: name[0] for name in self.gateways}

    async def ask(self, name, method, timeout_s, *arguments):
        assert method == "answer_gateway"
        await asyncio.sleep(0)
        if name in self.dead or name not in self.gateways:
            raise Unreachable
        return pickle.loads(
            pickle.dumps(await self.gateways[name].answer(*pickle.loads(pickle.dumps(arguments))))
        )


class WordCounter:
    """A model that generates a token for each word of its prompt. `wait` holds it, and `die` loses it."""

    available, tracer = True, None

    def __init__(self, name="chat", adapters=()):
        modules = {"lora_modules": [f"{each}=/adapters/{each}" for each in adapters]}
        self.model = Model(name=name, model="a/b", engine=modules)
        self.may_end, self.open = asyncio.Event(), 0

    async def request(self, call):
        words = json.loads(call.body)["prompt"].split()
        self.open += 1
        try:
            current_record.get().count(Usage(prompt=10, cached=4, generated=len(words)))
            yield Frame(b"begun", status=400 if "bad" in words else 200)
            if "wait" in words:
                await self.may_end.wait()
            if "die" in words:
                raise Refusal(503, "gone")
            yield Frame(b"", last=True)
        finally:
            self.open -= 1


def clients_of(deployment, model, keys, folder):
    """An HTTP client for each gateway, and its `Routes`. A node's gateways share a folder."""
    clients = {}
    for name, gateways in deployment.gateways.items():
        routes = routes_of({model.model.name: model}, gateways, folder / name[0])
        transport = httpx.ASGITransport(routes.app(Keyring(keys)))
        clients[name] = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        clients[name].routes = routes
    return clients


def key(name, **fields):
    return Key(name, digest(name.encode()), **{"rights": ("generate",)} | fields)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110  The stand-ins raise no events.
            await asyncio.sleep(0.001)
