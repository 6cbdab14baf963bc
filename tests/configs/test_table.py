import pytest

from configs.errors import UserError
from configs.files.table import find_table


def rows(text):
    return list(find_table(text, "t.csv", lambda cells: "a" in cells).rows())


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_keep_their_line_numbers_below_a_title(delimiter, newline):
    text = 'Export\n\n"a", b\n1, 2\n,\n"x\ny"\n'.replace(",", delimiter).replace("\n", newline)
    assert rows(text) == [(4, ["1", "2"]), (7, ["x\ny", ""])]


def test_a_single_column_is_not_split():
    assert rows("a\n1,2;3\n") == [(2, ["1,2;3"])]


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit():
    assert rows("a\n" + "x" * 200_000) == [(2, ["x" * 200_000])]


def test_an_unclosed_quote_is_refused_with_a_line():
    with pytest.raises(UserError, match=r"t\.csv:3: not valid CSV"):
        rows('a,b\n1,"2\n3,4\n')


def test_text_without_the_header_is_no_table():
    assert find_table("b,c\n1,2\n", "t.csv", lambda cells: "a" in cells) is None
