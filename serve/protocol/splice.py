"""Joins a resumed stream to the part that its client already has.

The new replica replays the old tokens, so its application writes the whole stream again. Each event that was
sent before is compared with the original and dropped. The two differ only in ids and times, and the
comparison teaches which old value to put for each new one in the rest.
"""

import re
from collections import defaultdict, deque

_END = b"\n\n"
_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')
# Neither pattern can match within a user's or a model's text, where quotation marks are escaped.
_NAME = re.compile(rb'("(?:id|item_id|call_id|system_fingerprint|(created)(?:_at)?)": ?)("[^"\\]*"|\d+)')


class Diverged(Exception):
    """The replay is not what the client was sent."""


class Splice:
    def __init__(self, sent: bytes) -> None:
        self._sent: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
        for event in _events(sent):
            self._sent[_lane(event)].append(event)
        self._old_names: dict[tuple[bytes, bytes], bytes] = {}

    def unsent(self, chunk: bytes) -> bytes:
        """Takes whole events."""
        fresh = []
        for event in _events(chunk):
            if not (sent := self._sent[_lane(event)]):
                fresh.append(self._renamed(event) + _END)
                continue
            original = sent.popleft()
            for new, old in zip(_NAME.finditer(event), _NAME.finditer(original), strict=False):
                self._old_names[new[2], new[3]] = old[3]
            if self._renamed(event) != original:
                raise Diverged
        return b"".join(fresh)

    def _renamed(self, event: bytes) -> bytes:
        return _NAME.sub(lambda name: name[1] + self._old_names.get((name[2], name[3]), name[3]), event)


def _events(stream: bytes) -> list[bytes]:
    return [event for event in stream.split(_END) if event and not event.startswith(b":")]


def _lane(event: bytes) -> bytes:
    """A choice's events keep their order, but choices may take their turns differently."""
    return choice[1] if (choice := _CHOICE.search(event)) else b""
