"""Validates and compiles each new grammar in a process that can be killed, before the engine is given it.

vLLM would validate it on the event loop and compile it inside the engine, in native code that has no limit
and cannot be interrupted. A fork server makes the processes, so that they start with vLLM imported.
"""

import asyncio
import contextlib
import copy
import gc
import hashlib
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import threading
from collections import OrderedDict
from typing import Any

import psutil
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config

from serve.engine.grammars.backends import Backends
from serve.engine.grammars.priority import run_when_idle
from serve.protocol.errors import Refusal
from serve.protocol.turns import Turns

MAX_CPU_S = 20
MAX_BYTES = 512 << 20
CORES_PER_CHILD = 16
CACHED_RESULTS, MAX_CACHED_BYTES = 1024, 64 << 10
_LONGEST_MESSAGE = 500


class GrammarSandbox:
    def __init__(self, config: Any) -> None:
        """Create it before the engine, whose threads could hold locks during the fork."""
        self._turns = Turns(max(1, len(os.sched_getaffinity(0)) // CORES_PER_CHILD))
        self._results: OrderedDict[tuple[str, bytes], bytes] = OrderedDict()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        tokenizer = cached_tokenizer_from_config(config.model_config)
        self._server = multiprocessing.get_context("fork").Process(
            target=_serve_forks, args=(theirs, config, tokenizer), daemon=True
        )
        with theirs:
            self._server.start()

    async def validated(self, grammar: Any, tenant: str) -> Any:
        """Returns the `StructuredOutputsParams` after vLLM's validation. Cancelling ends the child."""
        pickled = pickle.dumps(grammar)
        key = tenant, hashlib.sha256(pickled).digest()
        if not (result := self._results.get(key)):
            async with self._turns.of(tenant):
                result = self._results.get(key) or await self._run_in_child(pickled)
        self._cache(key, result)
        if isinstance(changes := pickle.loads(result), str):
            raise Refusal(400, changes, "structured_outputs")
        grammar = copy.copy(grammar)
        vars(grammar).update(changes)
        return grammar

    def check_health(self) -> None:
        if psutil.Process(self._server.pid).status() == psutil.STATUS_ZOMBIE:
            raise RuntimeError("the grammar sandbox's fork server has ended")

    def close(self) -> None:
        self._control.close()

    async def _run_in_child(self, pickled: bytes) -> bytes:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            writer.write(pickled)
            return await reader.read() or pickle.dumps(_beyond_limits())
        finally:
            writer.transport.abort()

    def _cache(self, key: tuple[str, bytes], result: bytes) -> None:
        if len(result) <= MAX_CACHED_BYTES:
            self._results[key] = result
            self._results.move_to_end(key)
        if len(self._results) > CACHED_RESULTS:
            self._results.popitem(last=False)


def _beyond_limits() -> str:
    limits = f"{MAX_CPU_S} s of CPU time and {MAX_BYTES >> 20} MiB"
    return f"the grammar cannot be compiled within the limits of {limits}; simplify it"


def _serve_forks(control: socket.socket, config: Any, tokenizer: Any) -> None:
    """It ends when the replica does, which closes `control`."""
    _detach_from_replica(control.fileno())
    backends = Backends(config)
    while connections := socket.recv_fds(control, 1, 1)[1]:
        with contextlib.suppress(Exception):  # The child then meets the same error, and reports it.
            backends.named("xgrammar")  # Reads the vocabulary, once for all children.
        with socket.socket(fileno=connections[0]) as connection:
            if not os.fork():
                try:
                    _compile_under_limits(connection, config, tokenizer, backends)
                finally:
                    os._exit(0)
    os._exit(0)


def _detach_from_replica(kept: int) -> None:
    """Drop the signal handlers and files inherited from the replica.

    Ray sees a replica die only when its sockets close, and a compiler's messages would quote the grammar.
    """
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {kept, nowhere}:  # noqa: PTH208
        os.dup2(nowhere, descriptor)


def _compile_under_limits(connection: socket.socket, config: Any, tokenizer: Any, backends: Backends) -> None:
    grammar = pickle.load(connection.makefile("rb"))
    threading.Thread(target=lambda: (connection.recv(1), os._exit(0)), daemon=True).start()
    run_when_idle()
    for kind, limit in (
        (resource.RLIMIT_CPU, MAX_CPU_S),
        (resource.RLIMIT_DATA, psutil.Process().memory_info().data + MAX_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (limit, limit))
    os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"
    before, params = dict(vars(grammar)), SamplingParams(structured_outputs=grammar)
    result: str | dict[str, object]
    try:
        params._validate_structured_outputs(config.model_config, config.structured_outputs_config, tokenizer)
        backends.compile(params)
        result = {name: value for name, value in vars(grammar).items() if value is not before.get(name)}
    except Exception as error:
        is_too_large = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        result = _beyond_limits() if is_too_large else sanitize_message(str(error)[:_LONGEST_MESSAGE])
    connection.sendall(pickle.dumps(result))
    connection.shutdown(socket.SHUT_WR)
