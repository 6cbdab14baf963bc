"""Reading a text file however an editor saved it."""

import codecs
from pathlib import Path

from configs.errors import UserError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    return decoded(data, str(path), max_bytes)


def decoded(data: bytes, name: str, max_bytes: int) -> str:
    if len(data) > max_bytes:
        raise UserError(f"{name}: larger than the limit of {max_bytes:,} bytes")
    if data.startswith(_WORKBOOK_MARKS):
        raise UserError(f"{name}: a workbook or an archive, not text; save it as UTF-8 text, such as CSV")
    try:
        # A second mark is left by a tool that took the first for text.
        return data.decode(_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}:{line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:  # UTF-16 without a mark: an ASCII character has one zero byte.
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"
