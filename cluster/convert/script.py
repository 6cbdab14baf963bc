"""Finding the vLLM servers that a script starts. Nothing is run, and this process's variables are not read.

Only a script that runs straight through is followed. A program cannot change its shell's variables, so it
is passed over. The shell's own commands can, so all but a few are refused.
"""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from cluster.convert.docker import Container, container_of
from cluster.convert.shell import (
    MAX_BYTES,
    PLAIN_COMMAND,
    UNKNOWN,
    Command,
    assigned_name,
    commands_in,
    expanded,
)
from configs.errors import UserError

MAX_COMMANDS, MAX_DEPTH = 1000, 3

_NOT_READ = re.compile(
    r"if|then|else|elif|fi|for|while|until|do|done|case|esac|select|function|coproc|!|\[\[?|test|false"
    r"|\.|source|eval|set|shopt|declare|typeset|local|readonly|let|read|readarray|mapfile|printf|getopts"
    r"|alias|trap|builtin|command|enable|pushd|popd|return|export|unset|bash|sh|xargs"
    rf"|[^/]*[={UNKNOWN}][^/]*|\w+(\+|\[.*\])?=.*",
    re.DOTALL,
)
_HARMLESS = re.compile(
    r"(\.|source) \S*/(activate|conda\.sh)( [\w-]+)?"
    r"|set( [-+][euxvE]+| [-+][euxvE]*o (pipefail|errexit|nounset|xtrace))+"
)
_TAKEN_TO_SUCCEED = ("cd", ".", "source", "set", "conda", "mkdir", "echo", "sleep", "pip", "ulimit")
_WRAPPERS = ("env", "exec", "nohup", "setsid", "time")
_SERVER_MODULE = r"vllm\.entrypoints\.[\w.]*api_server(\.\w+)?"
_SERVER = re.compile(
    rf"vllm serve|python[\d.]*( -u)? -m ({_SERVER_MODULE}|vllm\.entrypoints\.cli\.main serve)"
)
_RUNS_TEXT = re.compile(r"(ba)?sh( -[leux]+| --login)* -[leux]*c[leux]*")
_MENTIONS_SERVER = re.compile(r"vllm\s+serve|vllm\.entrypoints|vllm-openai|entrypoint[ =]\S*vllm\b")


@dataclass(frozen=True)
class ServeCommand:
    arguments: list[str]
    env: dict[str, str]
    after_cd: bool


@dataclass
class Script:
    servers: list[ServeCommand] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    _exported: set[str] = field(default_factory=set)
    _after_cd: bool = False
    _condition: str | None = None
    """The command that decides whether the present one runs."""
    _ended_by: str | None = None
    _characters: int = 0
    _depth: int = 0

    @classmethod
    def read(cls, text: str, env: Mapping[str, str] | None = None, depth: int = 0) -> "Script":
        """`env` is what an outer script has exported to it."""
        script, previous_end = cls(variables=dict(env or {}), _exported=set(env or ()), _depth=depth), "\n"
        for count, command in enumerate(commands_in(text)):
            if count == MAX_COMMANDS:
                raise UserError(f"the script has more than {MAX_COMMANDS:,} commands; {PLAIN_COMMAND}")
            if previous_end not in ("&&", "|"):
                before = dict(script.variables), set(script._exported)
                script._condition = None
            try:
                script._follow(command, piped="|" in (previous_end, command.end))
            except UserError as error:
                raise UserError(f"line {command.line}: {error}") from None
            if (previous_end := command.end) == "&":  # All that `&&` has joined ran in a shell of its own.
                script.variables, script._exported = before
        hidden = [name for name in script.variables if name not in script._exported]
        script.notes += [f"{name} is not exported, so it is left out of `env`" for name in hidden]
        return script

    def _follow(self, command: Command, piped: bool) -> None:
        own: dict[str, str] = {}
        words: list[str] = []
        for word in command.words:
            name = assigned_name(word)
            if name and not words:
                own[name] = expanded(word, ChainMap(own, self.variables), splits=False)[0].partition("=")[2]
                self._count(own[name])
            else:
                fields = expanded(word, self.variables, splits=not (name and words[0] == "export"))
                words += fields
                self._count(*fields)
        if words[:1] not in ([], ["export"], ["unset"]):
            self._run(words, own)
        elif piped or (words and own):
            raise UserError("set variables on a line of their own")
        else:
            self._require_certain()
            self._assign(words, own)

    def _assign(self, words: list[str], own: dict[str, str]) -> None:
        for word in words[1:]:
            name, equals, value = word.partition("=")
            if not name.isidentifier():
                raise UserError(f"`{words[0]}` is read only with plain names; {PLAIN_COMMAND}")
            if words[0] == "unset":
                self._exported.discard(name)
                self.variables.pop(name, None)
            else:
                self._exported.add(name)
                own |= {name: value} if equals else {}
        if "IFS" in own:
            raise UserError(f"IFS changes how words are split; {PLAIN_COMMAND}")
        self.variables |= own

    def _run(self, words: list[str], own: dict[str, str]) -> None:
        first, wrapper = words[0], None
        while words:
            if words[0] in _WRAPPERS or words[:2] == ["uv", "run"]:
                wrapper, words = words[0], words[1 + (words[0] == "uv") :]
            elif wrapper == "env" and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0], re.DOTALL)):
                own[assignment[1]], words = assignment[2], words[1:]
            else:
                break
        if not words:
            return
        start = [PurePath(words[0]).name, *words[1:5]]
        length = next((n for n in range(2, 6) if _SERVER.fullmatch(" ".join(start[:n]))), 0)
        env = {name: value for name, value in self.variables.items() if name in self._exported} | own
        is_inner = _MENTIONS_SERVER.search(" ".join(words)) and self._depth < MAX_DEPTH
        if length and "=" not in words[0]:
            self._add([ServeCommand(words[length:], env, False)])
        elif is_inner and (container := container_of(words, env)):
            self._run_in(container)
        elif (
            is_inner and _RUNS_TEXT.fullmatch(" ".join([start[0], *words[1:-1]])) and UNKNOWN not in words[-1]
        ):
            inner = Script.read(words[-1], env, self._depth + 1)
            self.notes += inner.notes
            self._add(inner.servers)
        else:
            self._pass_over(words, wrapper)
        self._ended_by = first if first in ("exec", "exit") else self._ended_by

    def _run_in(self, container: Container) -> None:
        inner = Script(variables=container.env, _exported=set(container.env), _depth=self._depth + 1)
        inner._run(container.command or ["true"], {})
        self.notes += [
            *inner.notes,
            "the container's image and options are dropped; only its variables are kept",
        ]
        self._add(
            [replace(each, arguments=list(map(container.on_host, each.arguments))) for each in inner.servers]
        )

    def _add(self, servers: list[ServeCommand]) -> None:
        for server in servers:
            self._require_certain()
            self._count(*server.env, *server.env.values())
            self.servers.append(replace(server, after_cd=server.after_cd or self._after_cd))

    def _pass_over(self, words: list[str], wrapper: str | None) -> None:
        name, text = words[0], " ".join(words)
        shown = "".join(name.replace(UNKNOWN, "$").partition("=")[:2])[:40]
        if name.startswith("-") and not wrapper:
            raise UserError(
                f"{shown} begins a command; put `vllm serve` or a backslash and newline before it"
            )
        if _NOT_READ.fullmatch(name) and not _HARMLESS.fullmatch(text):
            raise UserError(f"`{shown}` is not read, and may change what vLLM is given; {PLAIN_COMMAND}")
        if (
            _MENTIONS_SERVER.search(text)
            and name not in ("echo", "pkill", "pgrep", "grep")
            and words[:2] != ["docker", "pull"]
        ):
            raise UserError(
                f"vLLM is started through `{wrapper or shown}`, which is not read; "
                "write `NAME=value vllm serve MODEL ...`, with the variables and options that it passes on"
            )
        self.notes.append(f"the command `{shown}` is ignored")
        self._after_cd |= name == "cd"
        self._condition = self._condition if name in _TAKEN_TO_SUCCEED else shown

    def _require_certain(self) -> None:
        if cause := self._ended_by or self._condition:
            raise UserError(f"`{cause}` decides whether this runs; delete one of the two")

    def _count(self, *texts: str) -> None:
        self._characters += sum(map(len, texts)) + len(texts)
        if self._characters > 4 * MAX_BYTES:
            raise UserError(f"the script is longer than {4 * MAX_BYTES:,} characters once it is expanded")
