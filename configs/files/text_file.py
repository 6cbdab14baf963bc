"""Reading a text file of limited size, in UTF-8, UTF-16 or UTF-32."""

import json
from pathlib import Path

from configs.errors import UserError

_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # .xlsx or .zip, .xls, .gz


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
    if data.startswith(_ARCHIVE_SIGNATURES):
        raise UserError(f"{name}: a workbook or an archive, not text; save it as UTF-8 text, such as CSV")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte {error.object[error.start]:#04x}: {error.reason}"
        raise UserError(
            f"{name}:{line}: not {error.encoding.upper()} text ({cause}); save it as UTF-8"
        ) from None
