import csv
import gzip
import io
import os
import random

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from support.archives import Endless, Trickle, given, opened

pytestmark = pytest.mark.filterwarnings("error")
TABLES = st.lists(st.lists(st.text('aé ,"\r\n', max_size=4), max_size=4), max_size=5)


def written(rows, **options):
    out = io.StringIO(newline="")
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


@pytest.mark.filterwarnings("ignore:.*look like rows")
@for_all(TABLES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 7))
def test_reads_what_csv_writes(rows, encoding, step):
    assert list(given("a", Trickle(written(rows).encode(encoding), step)).parse_csv()) == rows


@pytest.mark.filterwarnings("ignore:.*look like rows")
@for_all(TABLES)
def test_dicts_are_those_of_dict_reader(rows):
    text = written([["x", "y"], *rows])
    for options in ({"restkey": None, "restval": None}, {"fieldnames": ["p"], "restkey": "more", "restval": "?"}):
        expected = list(csv.DictReader(io.StringIO(text, newline=""), **options))
        assert list(given("a", text.encode()).parse_csv_as_dict(**options)) == expected


@pytest.mark.parametrize("mode", ["t", "b"])
@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf"id",text\r\n1,"a\nb"\r\n',
        b'id,text\r1,"a\nb"',
        b'\n\nid,text\n\n1,"a\nb"\n\n',
        b'sep=;\r\nid;text\r\n1;"a\nb"\r\n',
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, mode, content):
    assert list(opened(tmp_path, {"a.csv": content}, mode).parse_csv_as_dict()) == [{"id": "1", "text": "a\nb"}]


def test_options_and_edge_files():
    assert list(given("a", b"").parse_csv()) == list(given("a", b"").parse_csv_as_dict()) == []
    assert list(given("a", b"\n").parse_csv()) == [[]]
    assert list(given("a", b"1\n").parse_csv(skip_lines=5)) == []
    assert list(given("a", b"t\n1,2").parse_csv(skip_lines=1, as_tuple=True, return_path=True)) == [("a", ("1", "2"))]


def test_long_field_leaves_the_limit_of_others_alone():
    limit, field, seen = csv.field_size_limit(), "x" * 3_000_000, set()

    class Watching(io.StringIO):
        def readline(self, size):
            seen.add(csv.field_size_limit())
            return super().readline(size)

    assert list(given("a", Watching(f'1,"{field}"\n2,3')).parse_csv()) == [["1", field], ["2", "3"]]
    assert list(given("a", f"x\n{field}".encode()).parse_csv_as_dict()) == [{"x": field}]
    assert seen == {limit}
    with pytest.raises(csv.Error, match="field limit"):
        list(csv.reader([field]))


@pytest.mark.parametrize("piece", [b"x", b",", b"x\n", b'\n","'], ids=["field", "fields", "lines", "quoted fields"])
@pytest.mark.parametrize("options", [{}, {"strict": False}])
def test_an_endless_row_is_refused(piece, options):
    with pytest.raises(csv.Error, match=r"a\.csv, line 2: .*limit of 200000.*`max_line_length`"):
        list(given("a.csv", Endless(b'1\n"', piece)).parse_csv(max_line_length=200_000, **options))


def test_unclosed_quote_does_not_swallow_the_rest():
    data = b'title\n1,a\n2,"b\n3,c\n'
    with pytest.raises(csv.Error, match=r"a\.csv, line 3: .*never closed.*QUOTE_NONE"):
        list(given("a.csv", data).parse_csv(skip_lines=1))
    assert list(given("a.csv", data).parse_csv(quoting=csv.QUOTE_NONE))[2:] == [["2", '"b'], ["3", "c"]]
    assert list(given("a.csv", data).parse_csv(strict=False))[2:] == [["2", "b\n3,c\n"]]


@pytest.mark.parametrize("separator", ";\t|")
def test_other_separator_is_pointed_out(separator):
    data = f'"x, y"{separator}z\n'.encode()
    with pytest.warns(UserWarning, match=r"a\.csv.*delimiter="):
        list(given("a.csv", data).parse_csv(strict=False))
    assert list(given("a.csv", data).parse_csv(delimiter=separator)) == [["x, y", "z"]]
    assert len(list(given("a.csv", data).parse_csv(delimiter=",", strict=False))) == 1


def test_repeated_column_is_pointed_out():
    with pytest.warns(UserWarning, match=r"a\.csv has several columns named 'x'"):
        assert list(given("a.csv", b"x,x\n1,2").parse_csv_as_dict()) == [{"x": "2"}]


@pytest.mark.parametrize("title", [b"Report", b"Report,,"])
def test_title_above_the_header_is_pointed_out(title):
    data = title + b"\nx,y,z\n1,2,3\n"
    with pytest.warns(UserWarning, match=r"a\.csv.*`skip_lines`") as caught:
        list(given("a.csv", data).parse_csv_as_dict())
    assert len(caught) == 1
    assert list(given("a.csv", data).parse_csv_as_dict(skip_lines=1)) == [{"x": "1", "y": "2", "z": "3"}]


def test_empty_columns_at_the_end_raise_no_warning():
    assert list(given("a.csv", b"x,,\n1,,,\n").parse_csv_as_dict()) == [{"x": "1", "": "", None: [""]}]


def test_registered_dialect():
    csv.register_dialect("colons", delimiter=":", quotechar="'")
    try:
        assert list(given("a", b"1:'2:3'").parse_csv(dialect="colons")) == [["1", "2:3"]]
    finally:
        csv.unregister_dialect("colons")


def test_errors_name_the_file():
    with pytest.raises(ValueError, match=r"a\.csv, line 2: could not convert"):
        list(given("a.csv", b"1\nx").parse_csv(quoting=csv.QUOTE_NONNUMERIC))
    with pytest.raises(csv.Error, match=r"a\.csv.*decode=True"):
        list(given("a.csv", b"1").parse_csv(decode=False))


def test_misspelt_option_is_refused_when_built():
    with pytest.raises(TypeError, match="delimeter"):
        given("a", b"").parse_csv(delimeter=";")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_stray_quotes_do_not_swallow_the_rows_between_them(delimiter):
    def table(last):
        rows = [[str(number), text] for number, text in enumerate(["a cat", '"Sunset', *["a dog"] * 98, last])]
        return rows, "".join(delimiter.join(row) + "\n" for row in rows).encode()

    rows, data = table('a 5" nail')
    with pytest.raises(csv.Error, match=r"a\.csv, line 2: a stray quote joins .* next 99 .*QUOTE_NONE"):
        list(given("a.csv", data).parse_csv(delimiter=delimiter))
    assert list(given("a.csv", data).parse_csv(delimiter=delimiter, quoting=csv.QUOTE_NONE)) == rows
    assert len(list(given("a.csv", data).parse_csv(delimiter=delimiter, strict=False))) == 2
    # With the second quote at the end of a field, this is valid CSV.
    rows, data = table('a nail of 5"')
    with pytest.warns(UserWarning, match=r"a\.csv, line 2: quotes join .* next 99 .*QUOTE_NONE"):
        list(given("a.csv", data).parse_csv(delimiter=delimiter))
    assert len(list(given("a.csv", data).parse_csv(delimiter=delimiter, strict=True))) == 2


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('1\t"Sunset\n2\ta nail of 5"\n', "quotes join"),
        ('"Sunset\na dog\na 5" nail\n', "3 lines are one row"),
        ('1\t"Sunset" at the pier\n2\t"Dawn" too\n', "loses its quotes"),
        ('1\t "a\tb"\n', "skipinitialspace"),
    ],
)
def test_other_misplaced_quotes_warn_once(text, problem):
    with pytest.warns(UserWarning, match=rf"a\.tsv, line 1: .*{problem}") as caught:
        rows = list(given("a.tsv", text.encode()).parse_csv(delimiter="\t"))
    assert len(caught) == 1
    assert rows == list(csv.reader(io.StringIO(text), delimiter="\t"))


@pytest.mark.parametrize(
    "field", ["12 Main St,\nSpringfield, IL,\nUSA", "One, two.\n\nThree, four.\nFive; six.", '{\n "a": 1,\n "b": 2\n}']
)
def test_ordinary_fields_of_several_lines_raise_no_warning(field):
    rows = [["id", "text"], ["1", field], ["2", "a;b|c"], ["3", 'say, "hi"']]
    assert list(given("a.csv", written(rows).encode()).parse_csv()) == rows


@pytest.mark.parametrize(
    "text",
    [
        "name;price, EUR\ntea;3\nrye;4\n",
        "1,5;2,5\n3,5;4,5\n",
        "\n\nname;price\ntea;3\n",
        "Export, March\nname;price\ntea;3\n",
        "a cat, asleep\t1\na dog\t2\n",
    ],
)
@pytest.mark.parametrize("options", [{}, {"dialect": "excel"}])
def test_a_comma_or_a_title_does_not_hide_another_separator(text, options):
    with pytest.warns(UserWarning, match=r"a\.csv.*delimiter='(;|\\t)'"):
        rows = list(given("a.csv", text.encode()).parse_csv(**options))
    assert rows == list(csv.reader(io.StringIO(text)))


def test_other_separators_inside_a_column_raise_no_warning():
    rows = [["id", "genres"], *[[str(number), "Drama|Comedy"] for number in range(50)]]
    assert list(given("a.csv", written(rows).encode()).parse_csv()) == rows


def test_a_row_from_a_pipe_arrives_before_the_next_is_written():
    reading, writing = os.pipe()
    with open(writing, "wb", buffering=0) as writer, open(reading, "rb") as reader:
        writer.write(b"one,two\n")
        assert next(iter(given("pipe", reader).parse_csv())) == ["one", "two"]


@pytest.mark.parametrize("mode", ["t", "b"])
@pytest.mark.parametrize(
    ("data", "what"),
    [
        (gzip.compress(b"a,b\n" * 99), r"gzip.*decompress\(\)"),
        ("a,b\r\n1,2\r\n".encode("utf-16-le"), "encoding='utf-16-le'"),
        ("名前,値段\n緑茶,三百\n".encode("utf-16-be"), "encoding='utf-16-be'"),
        ("名前,値段\n緑茶,三百\n".encode("utf-16-le"), "encoding='utf-16-le'"),
        ("a,b\n".encode("utf-32-le"), "encoding='utf-32-le'"),
        (b"<!DOCTYPE html>\n<title>Sign in</title>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (random.Random(0).randbytes(5000), "binary data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_table_is_named(tmp_path, mode, data, what):
    with pytest.raises(csv.Error, match=rf"a\.csv .*{what}"):
        list(opened(tmp_path, {"a.csv": data}, mode).parse_csv())


def test_unmarked_utf16_is_read_when_declared_and_one_nul_is_data():
    assert list(given("a", "é,b\n".encode("utf-16-le")).parse_csv(encoding="utf-16-le")) == [["é", "b"]]
    assert list(given("a", b"id,name\n1,tea\0\n").readlines(decode=True, return_path=False))[1] == "1,tea\0"


def test_a_byte_order_mark_overrides_a_legacy_encoding():
    for saved in ("utf-8-sig", "utf-16"):
        assert list(given("a", "é,b\n".encode(saved)).parse_csv(encoding="cp1252")) == [["é", "b"]]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"Exported,today\nx,y,z\n", "skip_lines"),
        (b"x, y\n1, 2\n", "skipinitialspace=True"),
        (b"x,y\n1,2\n  \n", "line of spaces"),
    ],
)
def test_dicts_that_are_probably_wrong_are_pointed_out(data, problem):
    with pytest.warns(UserWarning, match=rf"a\.csv.*{problem}"):
        list(given("a.csv", data).parse_csv_as_dict())
