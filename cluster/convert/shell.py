"""Reading pasted shell text into commands. Nothing is run, and this process's variables are not read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from configs.errors import UserError

MAX_BYTES = 256 * 1024
UNKNOWN = "\0"
"""Stands in a word for what only a shell could fill in."""

_PIECE = re.compile(
    r"""(?P<joint>\\[ \t]*\n) | (?P<space>[ \t]+) | (?P<redirect>(?:(?<!\S)\d|&)?>>?&?|<)
      | (?P<end>[\n;|&]) | '(?P<single>[^']*)' | "(?P<double>(?:[^"\\]|\\.)*)" | \\(?P<escaped>.)
      | (?P<expansion>\$\{[^}]*\}|\$\([^)]*\)|`[^`]*`|\$[\w@*]+) | (?P<plain>[^'"])""",
    re.VERBOSE | re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(r"""\\([\\"$`\n])|(\$\{[^}]*\}|\$\([^)]*\)|`[^`]*`|\$[\w@*]+)""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PREFIXES = ("$", "env", "export", "exec", "nohup", "sudo", "time")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    exports: bool = False

    def add(self, word: str) -> None:
        if not self.words and (assignment := _ASSIGNMENT.fullmatch(word)):
            self.env[assignment[1]] = assignment[2]
        elif not self.words and word in _PREFIXES:
            self.exports |= word == "export"
        else:
            self.words.append(word)


def split_arguments(words: list[str]) -> Command:
    """Words that the user's shell has already split."""
    command = Command()
    for word in words:
        command.add(word)
    return command


def split_script(text: str) -> list[Command]:
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
    text = re.sub(r"(?m)^```.*$", "", text) + "\n"
    commands, variables = [Command()], dict[str, str]()
    for word in _words(text, variables):
        if word is not None:
            commands[-1].add(word)
        else:
            variables |= {} if commands[-1].words else commands[-1].env
            commands.append(Command())
    return [command for command in commands if command.words or command.env]


def _words(text: str, variables: dict[str, str]) -> Iterator[str | None]:
    """None ends a command. `variables` grows as the text assigns them."""

    def expanded(expansion: str) -> str:
        return variables.get(expansion.lstrip("$").strip("{}"), UNKNOWN)

    at, word, redirected = 0, list[str](), False
    while at < len(text):
        if text[at] == "#" and not word:
            at = text.index("\n", at)
        if not (piece := _PIECE.match(text, at)):
            raise UserError(f"the quote on line {text.count(chr(10), 0, at) + 1} is never closed")
        at, kind = piece.end(), str(piece.lastgroup)
        if kind == "double":
            word.append(
                _IN_DOUBLE_QUOTES.sub(lambda m: m[1].strip("\n") if m[1] else expanded(m[2]), piece[kind])
            )
        elif kind == "expansion":
            word.append(expanded(piece[kind]))
        elif kind in ("single", "escaped", "plain"):
            word.append(piece[kind])
        elif kind != "joint":
            if word and not redirected:
                yield "".join(word)
            if sum(map(len, word)) > MAX_BYTES:
                raise UserError(f"a word is longer than {MAX_BYTES:,} characters once it is expanded")
            word, redirected = [], kind == "redirect" or (redirected and not word)
            if kind == "end":
                yield None
    yield "".join(word) or None
