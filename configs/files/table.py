"""Reading a CSV table: its header, its delimiter, and its rows with their line numbers."""

import csv
import io
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from configs.errors import UserError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 10_000


@dataclass(frozen=True)
class Table:
    source: str
    """What error messages call the file."""
    lines: Sequence[str]
    header_line: int
    """Counted from 1."""
    header: list[str]
    delimiter: str

    @property
    def title(self) -> Sequence[str]:
        """The lines above the header."""
        return self.lines[: self.header_line - 1]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The last line number and the cells of each row that is not blank. Short rows are padded."""
        csv.field_size_limit(sys.maxsize)  # `read_text` has already limited the size of the whole file.
        # A single column is not split: where Excel separates with semicolons, it leaves commas unquoted.
        delimiter = self.delimiter if len(self.header) > 1 else _NO_DELIMITER
        body = self.lines[self.header_line :]
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row] + [""] * (len(self.header) - len(row))
                if any(cells):
                    yield self.header_line + reader.line_num, cells
        except csv.Error as error:
            line = self.header_line + reader.line_num
            raise UserError(f"{self.source}:{line}: not valid CSV: {error}") from None


def find_table(text: str, source: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table under the first line whose cells satisfy `is_header`. A title may come before it."""
    lines = io.StringIO(text, newline=None).readlines()
    not_blank = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in itertools.islice(not_blank, _MAX_TITLE_LINES):
        tables = [Table(source, lines, number, _cells(line, each), each) for each in _DELIMITERS]
        if matching := [table for table in tables if is_header(table.header)]:
            return max(matching, key=lambda table: len(table.header))
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]
