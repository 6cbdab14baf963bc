"""Splitting shell text into simple commands, and expanding their words. All other syntax is refused."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from configs.errors import UserError

MAX_BYTES = 256 * 1024
UNKNOWN = "\0"
"""A placeholder for text that only a shell could expand. Before `~`, it marks the home folder."""
PLAIN_COMMAND = "give the `vllm serve` command alone, with its values written out"

_SPLIT, _QUOTED = "\1", "\2"
_NESTED = r"""(?:[^(){}'"`\\]|'[^']*'|"[^"()`\\]*")*"""
# Not `${A:=1}` or `$((A=1))`, which assign.
_EXPANSION = rf"\$(?:\w+\b(?!\\\n\w)|[@*#?!$]|\{{\w+(?::?[-+?%/#]{_NESTED})?\}}|\({_NESTED}\))|`[^`\\]*`"
_IN_DOUBLE_QUOTES = re.compile(rf"""\\([\\"$`\n])|({_EXPANSION})""", re.ASCII)
_PIECE = re.compile(
    rf"""'(?P<single>[^']*)' | "(?P<double>(?:[^"\\$`]|\\.|{_EXPANSION}|\$(?![\w@*#?!${{(\[]|\\\n))*)"
      | \\(?![ \t]+[\n#])(?P<escaped>.) | (?P<expansion>{_EXPANSION})
      | (?P<plain>[^ \t\n'"\\$`;&|<>(){{}}]+)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_BETWEEN_WORDS = re.compile(
    r"""[ \t]+ | \\[ \t]*\n | \#.* | <[ \t]*/dev/null
      | \|\|[ \t]*(?:true|exit(?:[ ]\d+)?)(?=[ \t]*[\n;\#])
      | (?P<redirect>[\d&]?>>?&?[ \t]*(?![ \t]*--?\w)) | (?P<end>&&|\|(?!\|)&?|[\n;&])""",
    re.VERBOSE,
)
_WILDCARD = re.compile(r"[*?]|/\S*\[")
_NOT_READ = {
    "'": "the quote on line {line} is never closed",
    '"': "the quote on line {line} is never closed, or holds a `$` that only a shell can read",
    "{": "line {line}: `{{` is not read; if this is JSON that has lost its quotes, put it in single ones",
    "\\": "line {line}: a backslash must end its line; move the comment above the command",
}

Word = list[re.Match[str]]


@dataclass(frozen=True)
class Command:
    line: int
    words: list[Word]
    end: str
    """A newline, `;`, `&`, `&&` or `|`."""


def commands_in(text: str) -> Iterator[Command]:
    """A pasted prompt, a code fence, a no-break space and a space after a backslash are forgiven."""
    if re.search(f"[{UNKNOWN}{_SPLIT}{_QUOTED}]", text):
        raise UserError(f"this is not the text of a script; {PLAIN_COMMAND}")
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").lstrip("\ufeff")
    text = re.sub(r"(?m)^[ \t]*(```\w*[ \t]*$|\$ )", "", text) + "\n\n"
    at, line, words = 0, 1, list[Word]()
    while at < len(text):
        start, between = at, _BETWEEN_WORDS.match(text, at)
        at, word = between.end() if between else at, []
        if not between or between["redirect"]:
            while piece := _PIECE.match(text, at):
                word.append(piece)
                at = piece.end()
            if not word or text[at] in "({$`":
                raise _refusal(text[at if word else start :], line)
            words += [] if between else [word]
        elif between["end"] and words:
            yield Command(line, words, "|" if between["end"] == "|&" else between["end"])
            words = []
        elif between["end"] not in (None, "\n"):
            raise _refusal(text[start:], line)
        line += text.count("\n", start, at)


def _refusal(rest: str, line: int) -> UserError:
    if rest[0] in _NOT_READ:
        return UserError(_NOT_READ[rest[0]].format(line=line))
    syntax = re.split(r"[\w\s'\"-]", rest, maxsplit=1)[0][:3] or rest[0]
    return UserError(f"line {line}: `{syntax}` is shell syntax that is not read; {PLAIN_COMMAND}")


def assigned_name(word: Word) -> str | None:
    found = re.match(r"([A-Za-z_]\w*)=", word[0]["plain"] or "", re.ASCII)
    return found[1] if found else None


def expanded(word: Word, variables: Mapping[str, str], splits: bool = True) -> list[str]:
    """The arguments that it becomes. In an assignment nothing `splits`, and there are no wildcards."""
    size = 0

    def value_of(expansion: str) -> str:
        nonlocal size
        value = variables.get(expansion.removeprefix("$").strip("{}"), UNKNOWN)
        if (size := size + len(value)) > MAX_BYTES:
            raise UserError(f"a word is longer than {MAX_BYTES:,} characters once it is expanded")
        return value if expansion[0] == "$" else UNKNOWN

    text = ""
    for piece in word:
        kind = str(piece.lastgroup)
        part = piece[kind]
        if kind == "double":
            part = _IN_DOUBLE_QUOTES.sub(lambda m: m[1].strip("\n") if m[1] else value_of(m[2]), part)
        elif kind == "expansion":
            part = re.sub(r"[ \t\n]", _SPLIT, value_of(part)) if splits else value_of(part)
        elif kind == "plain":
            before = "(?:(?<=[=:])" + ("|^)" if piece is word[0] else ")")
            part = re.sub(f"{before}~", f"{UNKNOWN}~", part)
        if kind in ("plain", "expansion"):
            text += _WILDCARD.sub(UNKNOWN, part) if splits else part
        elif piece[0] != "\\\n":
            text += _QUOTED + part
    return [field.replace(_QUOTED, "") for field in text.split(_SPLIT) if field]
