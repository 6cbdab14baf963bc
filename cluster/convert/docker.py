"""The command that a `docker run` starts in its container, and the variables that it gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from configs.errors import UserError

_SWITCHES = {
    *("--detach", "--init", "--interactive", "--no-healthcheck", "--oom-kill-disable", "--privileged"),
    *("--publish-all", "--quiet", "--read-only", "--replace", "--rm", "--sig-proxy", "--tty"),
}
_SHORT_SWITCHES = "ditPq"
_PROGRAMS = ("vllm", "python", "bash", "sh")


@dataclass
class Container:
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)
    """The host's folder, by the container's."""

    def on_host(self, word: str) -> str:
        """The word, with a path in a mounted folder as the host knows it."""
        name, equals, path = word.rpartition("=")
        for inside, outside in sorted(self.mounts.items(), reverse=True):
            if path == inside or path.startswith(f"{inside}/"):
                return name + equals + outside + path.removeprefix(inside)
        return word


def container_of(words: Sequence[str], exported: Mapping[str, str]) -> Container | None:
    """None if the words are another command. `-e NAME` alone passes on what the script has exported."""
    rest = list(words[words[0] == "sudo" :])
    if not rest or PurePath(rest.pop(0)).name not in ("docker", "podman"):
        return None
    rest = rest[rest[:1] == ["container"] :]
    if not rest or rest.pop(0) != "run":
        return None
    container, entrypoint = Container(), None
    while rest and rest[0].startswith("-"):
        option, value = _take_option(rest)
        if option in ("-e", "--env"):
            name, equals, given = value.partition("=")
            container.env |= {name: given if equals else exported[name]} if equals or name in exported else {}
        elif option in ("-v", "--volume") and ":" in value:
            outside, inside, *_ = value.split(":")
            container.mounts[inside.rstrip("/")] = outside.rstrip("/")
        elif option == "--entrypoint":
            entrypoint = [value] if value else []
        elif option == "--env-file":
            raise UserError("--env-file is not read; give each of its variables with -e")
    image, *command = rest or [""]
    if entrypoint is None:  # vLLM's own images start the server, and take only its arguments.
        is_program = command and PurePath(command[0]).name.rstrip("0123456789.") in _PROGRAMS
        entrypoint = ["vllm", "serve"] if "vllm-openai" in image and not is_program else []
    container.command = [*entrypoint, *command]
    return container


def _take_option(words: list[str]) -> tuple[str, str]:
    """Removes the first option from the words, with its value if it takes one."""
    word = words.pop(0)
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        has_value = bool(equals) or option in _SWITCHES
    else:
        letters = word[1:].lstrip(_SHORT_SWITCHES)
        option, value = f"-{letters[:1]}", letters[1:].removeprefix("=")
        has_value = bool(value) or not letters
    return option, value if has_value or not words else words.pop(0)
