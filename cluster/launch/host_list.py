"""Reading a list of hosts: one a line, or as a spreadsheet, /etc/hosts, MPI, Slurm or Ansible has it."""

import difflib
import ipaddress
import re
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from configs.errors import UserError
from configs.fleet import ACCELERATORS
from serve.placement import DRAFTERS

MAX_HOSTS = 1024
MAX_BYTES = 1 << 20
MAX_GPUS = 64

_KINDS = {name.lower(): name for name in ACCELERATORS}
_ROLES = {"head": "head", "drafter": DRAFTERS, DRAFTERS: DRAFTERS, "worker": None, "workers": None}
_HEADING = re.compile(r"(host|node|server)s?(_?name)?|ips?|(ip_?)?address(es)?|name", re.IGNORECASE)
_WORD = re.compile(r"(?:\[[^\]]*\]|[^\s,;|\"'])+")
_RANGE = re.compile(r"\[([\d,:-]+)\]")
_KEYS = {"slots", "gpus", "accelerator", "role", "ansible_host"}


@dataclass(frozen=True)
class Host:
    address: str
    accelerator: str | None = None
    gpus: int | None = None
    """With the accelerator, what `verify` expects to find. Ray counts them itself."""
    role: str | None = None


@dataclass(frozen=True)
class HostList:
    hosts: list[Host]
    """The head is first."""
    user: str | None = None


@dataclass
class _Line:
    addresses: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    users: set[str] = field(default_factory=set)
    traits: dict[str, str | int] = field(default_factory=dict)

    def set(self, trait: str, value: str | int) -> None:
        if self.traits.setdefault(trait, value) != value:
            raise ValueError(f"it gives both {self.traits[trait]} and {value} as the {trait}; keep one")


def parse(text: str, source: str, resolve: Callable[[str], str] = socket.gethostbyname) -> HostList:
    hosts: dict[str, Host] = {}
    users: set[str] = set()
    for number, line in _lines(text, source):
        try:
            for host in _hosts(line, resolve):
                if hosts.setdefault(host.address, host) != host:
                    raise ValueError(f"{host.address} is listed earlier, with other details; keep one")
                if len(hosts) > MAX_HOSTS:
                    raise ValueError(f"more than the limit of {MAX_HOSTS} hosts")
        except ValueError as error:
            raise UserError(f"{source}:{number}: {error}") from None
        users |= line.users
    heads = [host.address for host in hosts.values() if host.role == "head"]
    if not hosts:
        raise UserError(f"{source}: no hosts; write one address a line, with the head first")
    if len(heads) > 1 or len(users) > 1:
        what, several = ("head", heads) if len(heads) > 1 else ("SSH user", sorted(users))
        raise UserError(f"{source}: a cluster has one {what}, not {' and '.join(several)}")
    ordered = sorted(hosts.values(), key=lambda host: host.role != "head")
    unmarked = [replace(host, role=None) if host.role == "head" else host for host in ordered]
    return HostList(unmarked, next(iter(users), None))


def _lines(text: str, source: str) -> Iterator[tuple[int, _Line]]:
    rows = [(number, row.partition("#")[0].strip()) for number, row in enumerate(text.splitlines(), 1)]
    heading = next((number for number, row in rows if _is_heading(row)), 0)
    if any(re.search(r"\d+\.\d+\.\d+\.\d+", row) for _, row in rows[:heading]):
        heading = 0  # Only a title may stand above it.
    group = ""
    for number, row in rows[heading:]:
        if re.fullmatch(r"\[[a-z][\w:-]*\]", row, re.IGNORECASE):
            group = row[1:-1].lower()
            continue
        if ":" in group or _is_heading(row) or not re.search(r"\w", row) or row.lower().startswith("sep="):
            continue
        line = _Line()
        try:
            for word in _WORD.findall(re.sub(r"^[-*]\s+", "", row)):
                _read(word, line)
            if role := _ROLES.get(group):
                line.set("role", role)
        except ValueError as error:
            raise UserError(f"{source}:{number}: {error}") from None
        yield number, line


def _is_heading(row: str) -> bool:
    words = _WORD.findall(row)
    return any(map(_HEADING.fullmatch, words)) and not re.search(r"[\d.\[]", row)


def _read(word: str, line: _Line) -> None:
    key, equals, value = word.partition("=")
    if equals and key.lower() == "ansible_user":
        line.users.add(value)
        return
    if equals and key.lower() not in _KEYS:
        return  # Another tool's setting.
    word = value if equals else word
    bare = word.lower()
    if counted := re.fullmatch(r"(\d+)[x*](\w+)|([a-z]\w+):(\d+)", bare):
        count, kind = (counted[1], counted[2]) if counted[1] else (counted[4], counted[3])
        if kind in _KINDS:
            _read(count, line)
            bare = kind
    if bare in _KINDS:
        line.set("accelerator", _KINDS[bare])
    elif bare in _ROLES:
        if role := _ROLES[bare]:
            line.set("role", role)
    elif number := re.fullmatch(r"(\d{1,9})(\.0+|x)?", bare):
        if int(number[1]) > MAX_GPUS:
            raise ValueError(f"{word} is read as a number of GPUs, and the limit is {MAX_GPUS} on a host")
        line.set("gpus", int(number[1]))
    elif bare not in ("amd", "instinct", "gpus", "x"):
        user, at, name = word.rpartition("@")
        line.users |= {user} if at else set()
        for each in _expanded(name.removesuffix(":22")):
            (line.addresses if re.fullmatch(r"[\d.]+", each) else line.names).append(each)


def _expanded(name: str) -> list[str]:
    """`gpu[01-03,07]` is four hosts."""
    if not (match := _RANGE.search(name)):
        return [name]
    names: list[str] = []
    tails = _expanded(name[match.end() :])
    for part in match[1].split(","):
        bounds = re.fullmatch(r"(\d{1,9})(?:[-:](\d{1,9}))?", part)
        numbers = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
        if not (bounds and 0 < len(numbers) * len(tails) <= MAX_HOSTS - len(names)):
            raise ValueError(f"{name!r:.60} is not a range of 1 to {MAX_HOSTS} hosts, such as gpu[01-04]")
        names += [f"{name[: match.start()]}{n:0{len(bounds[1])}}{tail}" for n in numbers for tail in tails]
    return names


def _hosts(line: _Line, resolve: Callable[[str], str]) -> Iterator[Host]:
    for name in line.names:
        _require_name(name)
    if len(line.addresses) > 1 and line.names:
        raise ValueError(f"it has {len(line.addresses)} addresses; keep the one that the hosts reach it by")
    if not (line.addresses or line.names):
        raise ValueError("it names no host")
    for each in line.addresses or line.names:  # Beside an address, a name is only a label.
        try:
            address = ipaddress.IPv4Address(each if line.addresses else resolve(each))
        except ipaddress.AddressValueError:
            raise ValueError(f"{each!r:.60} is not an IPv4 address") from None
        except (OSError, UnicodeError):
            raise ValueError(f"no host is named {each!r:.60}; give its address") from None
        if address.is_loopback or address.is_unspecified or address.is_multicast:
            raise ValueError(f"{each} is {address}, which other hosts cannot reach; give its network address")
        yield Host(str(address), **line.traits)  # type: ignore[arg-type]


def _require_name(name: str) -> None:
    if ":" in name:
        raise ValueError(f"{name!r:.60}: Ray's launcher takes only IPv4 hosts, with SSH on port 22")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"{name!r:.60} is not a host, an accelerator, a number of GPUs or a role")
    if re.fullmatch(r"(\d+x)?mi\d{3}\w?", name, re.IGNORECASE):
        raise ValueError(f"{name!r} is not a known accelerator; use one of {', '.join(ACCELERATORS)}")
    if name.isalpha() and (close := difflib.get_close_matches(name.lower(), ["head", DRAFTERS], 1, 0.75)):
        raise ValueError(f"{name!r} is not a role; did you mean `{close[0]}`?")
