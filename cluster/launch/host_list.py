"""Reading a list of hosts: one a line, or as a spreadsheet, /etc/hosts, MPI, Slurm or Ansible has it.

A word that is not understood is refused by name.
"""

import difflib
import ipaddress
import re
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace

from configs.errors import UserError
from configs.files.table import find_table
from configs.schema.fleet import ACCELERATORS, SIBLINGS
from serve.ray.placement import DRAFTERS

MAX_HOSTS = 1024
MAX_BYTES = 1 << 20
MAX_GPUS = 64

_KINDS = {name.lower(): name for name in ACCELERATORS} | {
    name.lower(): kind for name, kind in SIBLINGS.items()
}
_ROLES = {"head": "head", "drafter": DRAFTERS, DRAFTERS: DRAFTERS, "worker": None, "workers": None}
_WORKER_WORDS = ("worker", "workers")
_FILLERS = ("amd", "instinct", "gpus", "x")
_HOST_COLUMN = re.compile(r"(host|node|server)s?(_?name)?|ips?|(ip_?)?address(es)?|name", re.IGNORECASE)
_OTHER_COLUMN = re.compile(r"((gpus?|accelerators?|count|num|number|of|slots|type|model|role)_?)+", re.I)
_WORD = re.compile(r"(?:\[[^\]]*\]|[^\s,;|\"'])+")
_ADDRESS = re.compile(r"[\d.]+")
_RANGE = re.compile(r"\[([\d,:-]+)\]")
_COMMENT = re.compile(r"(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")  # Not a spreadsheet's `#N/A` in a cell.
_COUNT = re.compile(r"^(\d{1,9})[x*]|:(\d{1,9})$")
_GROUP = re.compile(r"\[([a-z][\w-]*)(?::(\w+))?\]", re.IGNORECASE)
_LIKE_A_ROLE = re.compile(r"head|master|primary|leader|control|draft|pool", re.IGNORECASE)
_LIKE_A_GPU = re.compile(r"(\d+x)?(mi|gfx|rtx|gb|[abhv])\d{3,4}[a-z]?", re.IGNORECASE)
_TRAIT_KEYS = {"slots": "gpus", "gpus": "gpus", "accelerator": "accelerator", "role": "role"}
_USER_KEYS = ("ansible_user", "ansible_ssh_user")
_HOST_KEYS = ("ansible_host", "ansible_ssh_host")
_FIXED_KEYS = {"ansible_port": "22", "ansible_ssh_port": "22", "ansible_connection": "ssh"}
_IRRELEVANT_KEYS = ("ansible_python_interpreter", "max_slots")
"""Settings that are ignored, as they affect neither the host's address, its GPUs nor the login."""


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
    is_worker: bool = False
    alias: str | None = None
    """Ansible's own name for the host."""

    def set(self, trait: str, value: str | int) -> None:
        if self.traits.setdefault(trait, value) != value:
            raise ValueError(f"it gives both {self.traits[trait]} and {value} as the {trait}; keep one")


def parse(text: str, source: str, resolve: Callable[[str], str] = socket.gethostbyname) -> HostList:
    hosts: dict[str, Host] = {}
    users: set[str] = set()
    workers: set[str] = set()
    lines = list(_lines(text, source))
    aliases = {line.alias: each for _, line in lines if line.alias for each in line.addresses or line.names}
    for number, line in lines:
        try:
            for host in _hosts(line, lambda name: _address_of(aliases.get(name, name), resolve)):
                workers |= {host.address} if line.is_worker else set()
                hosts[host.address] = _merged(hosts.get(host.address, host), host)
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
    if not heads and ordered[0].address in workers:
        raise UserError(f"{source}: the first host would be the head, but it is a worker; mark one `head`")
    unmarked = [replace(host, role=None) if host.role == "head" else host for host in ordered]
    return HostList(unmarked, next(iter(users), None))


def _address_of(name: str, resolve: Callable[[str], str]) -> str:
    return name if _ADDRESS.fullmatch(name) else resolve(name)


def _merged(earlier: Host, host: Host) -> Host:
    """An inventory may give a host's details once, and then name it in a group."""
    details = {name: value for name, value in asdict(host).items() if value is not None}
    if any(getattr(earlier, name) not in (None, value) for name, value in details.items()):
        raise ValueError(f"{host.address} is listed earlier, with other details; keep one")
    return replace(earlier, **details)


def _rows(text: str, source: str) -> tuple[str | None, list[tuple[int, str]]]:
    """The heading if the list is a table, and the rows with their line numbers, from the heading on."""
    lines = [_COMMENT.sub("", line).strip() for line in text.splitlines()]
    if any(map(_GROUP.fullmatch, lines)):  # In an Ansible inventory, `;` also starts a comment.
        lines = [line.partition(";")[0].strip() for line in lines]
    lines = [line if re.search(r"\w", line) and line[:4].lower() != "sep=" else "" for line in lines]
    rows = [(number, line) for number, line in enumerate(lines, 1) if line]
    table = find_table("\n".join(lines), source, lambda cells: _is_heading(",".join(cells)))
    if table is None or not all(_is_title(line) for line in table.title if line.strip()):
        return None, rows
    heading = ",".join(table.header)
    if len(table.header) > 1:
        # A row is read word by word, whatever column a word is in.
        body = [(number, ",".join(cells)) for number, cells in table.rows()]
    else:  # The columns are separated by spaces.
        body = [(number, row) for number, row in rows if number > table.header_line]
    return heading, [(table.header_line, heading), *body]


def _lines(text: str, source: str) -> Iterator[tuple[int, _Line]]:
    heading, rows = _rows(text, source)
    groups = {match[1].lower() for _, row in rows if (match := _GROUP.fullmatch(row))}
    group, section = "", ""
    for number, row in rows:
        line = _Line(is_worker=group in _WORKER_WORDS)
        try:
            if row == heading:
                _check_heading(row)
            elif match := _GROUP.fullmatch(row):
                group, section = match[1].lower(), (match[2] or "").lower()
                _check_group(group, section)
            elif section == "vars":
                _read_variable(row, line)
            elif section == "children":
                if row.lower() not in groups:
                    raise ValueError(f"{row.split()[0]!r:.60} is not a group; list hosts under [{group}]")
            else:
                _read_host_line(row, line, is_table=bool(heading))
                if role := _ROLES.get(group):
                    line.set("role", role)
        except ValueError as error:
            raise UserError(f"{source}:{number}: {error}") from None
        yield number, line


def _is_title(row: str) -> bool:
    """Whether a line above the heading is prose: several words, none of which describes a host."""
    words = _WORD.findall(row)
    has_host = re.search(r"\w\.\w|[a-z-]\d|[=\[@]", row, re.IGNORECASE)
    return len(words) > 1 and not (
        has_host or _is_heading(row) or _trait(words[1]) in ("role", "accelerator")
    )


def _is_heading(row: str) -> bool:
    words = _WORD.findall(row)
    is_row = len(words) > 1 and words[1].lower() in _ROLES
    has_columns = re.search(r"[,;|\t]\W*\w", row) or all(map(_is_column, words))
    return bool(
        any(map(_HOST_COLUMN.fullmatch, words)) and has_columns and not (is_row or re.search(r"[\d.\[]", row))
    )


def _is_column(word: str) -> bool:
    return bool(_HOST_COLUMN.fullmatch(word) or _OTHER_COLUMN.fullmatch(word))


def _check_heading(row: str) -> None:
    for word in _WORD.findall(row):
        if not _is_column(word):
            raise ValueError(f"the column {word!r:.60} is not understood; keep host, GPU, count and role")


def _check_group(group: str, section: str) -> None:
    if section not in ("", "vars", "children"):
        raise ValueError(f"[{group}:{section}] is not understood; remove it")
    if section == "children" and _ROLES.get(group):
        raise ValueError(f"[{group}:children] is not read; list those hosts under [{group}]")
    if group not in _ROLES and _LIKE_A_ROLE.search(group):
        raise ValueError(f"the group [{group}] is not a role; name it [head], [drafters] or [workers]")


def _read_variable(row: str, line: _Line) -> None:
    key, _, value = (part.strip().strip("\"'") for part in row.partition("="))
    if key.lower() in (*_TRAIT_KEYS, *_HOST_KEYS):
        raise ValueError(f"`{key}` is not read for a whole group; put it on each host's line")
    _read_setting(key, value, line)


def _read_host_line(row: str, line: _Line, is_table: bool) -> None:
    if row.startswith(";") and not is_table:
        raise ValueError("it begins with `;`; begin a comment with `#`")
    words = _WORD.findall(re.sub(r"\s*=\s*[\"']?", "=", re.sub(r"^[-*]\s+", "", row)))
    if any(word.lower().partition("=")[0] in _HOST_KEYS for word in words[1:]) and "=" not in words[0]:
        line.alias = words.pop(0)
    for word in words:
        key, equals, value = word.partition("=")
        if equals:
            _read_setting(key, value, line)
        elif trait := _trait(word):
            _read_trait(trait, word, line)
        elif word.lower() not in _FILLERS:
            _read_host(word, line)
    if not (line.addresses or line.names):
        raise ValueError("it names no host")


def _read_setting(key: str, value: str, line: _Line) -> None:
    """An error never quotes an unknown key's value, which may be a password."""
    name = key.lower()
    if name in _USER_KEYS and value:
        line.users.add(value)
    elif name in _HOST_KEYS:
        _read_host(value, line)
    elif name in _TRAIT_KEYS:
        if _trait(value) != _TRAIT_KEYS[name]:
            raise ValueError(
                f"{value!r:.60} is not a value of `{key}`; write, say, gpus=8 accelerator=MI355X role=head"
            )
        _read_trait(_TRAIT_KEYS[name], value, line)
    elif name in _FIXED_KEYS:
        if value != _FIXED_KEYS[name]:
            raise ValueError(f"`{key}` is {value!r:.60}, but Ray's launcher takes only SSH on port 22")
    elif name not in _IRRELEVANT_KEYS:
        advice = (
            "remove it, and pass that key to `cluster authorize --identity`" if "key" in name else "remove it"
        )
        raise ValueError(f"the setting `{key:.60}` is not understood; {advice}")


def _trait(word: str) -> str | None:
    """Whether a word is a role, a GPU count or an accelerator. `8xMI355X` counts as an accelerator."""
    bare = word.lower()
    if bare in _ROLES:
        return "role"
    if re.fullmatch(r"\d{1,9}(\.0+|x)?", bare):
        return "gpus"
    return "accelerator" if _COUNT.sub("", bare, 1) in _KINDS else None


def _read_trait(trait: str, word: str, line: _Line) -> None:
    bare = word.lower()
    if trait == "role":
        line.is_worker |= bare in _WORKER_WORDS
        if role := _ROLES[bare]:
            line.set("role", role)
    elif trait == "accelerator":
        line.set("accelerator", _KINDS[_COUNT.sub("", bare, 1)])
        if count := _COUNT.search(bare):
            _read_trait("gpus", count[1] or count[2], line)
    elif (gpus := int(float(bare.removesuffix("x")))) > MAX_GPUS:
        raise ValueError(f"{word} is read as a number of GPUs, and the limit is {MAX_GPUS} on a host")
    else:
        line.set("gpus", gpus)


def _read_host(word: str, line: _Line) -> None:
    user, at, name = word.rpartition("@")
    line.users |= {user} if at else set()
    if slots := re.fullmatch(r"([^:]+):([1-8]|16)", name):  # MPICH's. No SSH port is so low.
        name = slots[1]
        line.set("gpus", int(slots[2]))
    for each in _expanded(name.removesuffix(":22")):
        (line.addresses if _ADDRESS.fullmatch(each) else line.names).append(each)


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
    for name in line.names if line.addresses else ():
        _require_label(name, line.names)
    for each in line.addresses or line.names:
        try:
            address = ipaddress.IPv4Address(each if line.addresses else resolve(each))
        except ipaddress.AddressValueError:
            raise ValueError(f"{each!r:.60} is not an IPv4 address") from None
        except (OSError, UnicodeError):
            raise ValueError(
                f"no host is named {each!r:.60}; give its address, or put a note after `#`"
            ) from None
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


def _require_label(name: str, beside: list[str]) -> None:
    """Accepts a name beside an address, as in /etc/hosts, unless it looks like a mistyped GPU or role."""
    if _LIKE_A_GPU.fullmatch(name):
        raise ValueError(f"{name!r} is not a known accelerator; use one of {', '.join(ACCELERATORS)}")
    is_numbered_or_dotted = re.match(r"[a-z].*[\d.]", name, re.IGNORECASE)
    is_short_form = any(other.startswith(f"{name}.") for other in beside)
    if _LIKE_A_ROLE.search(name) or not (is_numbered_or_dotted or is_short_form):
        raise ValueError(
            f"{name!r:.60} is not understood; the roles are `head`, `drafters` and `worker`, "
            "and a label or a note goes after `#`"
        )
