import csv
import gzip
import io
import os
import random
from contextlib import suppress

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


@for_all(TABLES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 7))
def test_reads_what_csv_writes(rows, encoding, step):
    options = {"strict": True, "encoding": encoding.removesuffix("-sig")}
    assert list(given("a", Trickle(written(rows).encode(encoding), step)).parse_csv(**options)) == rows


@for_all(TABLES)
def test_by_default_no_row_is_changed_and_only_empty_ones_are_left_out(rows):
    rows, found = [["x", "y"], *rows], []
    with suppress(csv.Error):
        found += given("a", written(rows).encode()).parse_csv()
        assert len(found) >= sum(any(field.strip() for field in row) for row in rows)
    rest = iter(rows)
    assert all(row in rest for row in found)


@for_all(TABLES)
def test_dicts_are_those_of_dict_reader(rows):
    text = written([["x", "y"], *rows])
    for options in ({"restkey": None, "restval": None}, {"fieldnames": ["p"], "restkey": "more", "restval": "?"}):
        expected = list(csv.DictReader(io.StringIO(text, newline=""), **options))
        assert list(given("a", text.encode()).parse_csv_as_dict(strict=True, **options)) == expected


@pytest.mark.parametrize("mode", ["t", "b"])
@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf"id",text\r\n1,"a\nb"\r\n',
        b'id,text\r1,"a\nb"',
        b'\n\nid,text\n\n1,"a\nb"\n\n',
        b',\nid,text\n  \n,\n1,"a\nb"\n,\n',
        b'id ,text ,,\n1,"a\nb",,\n',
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
    with pytest.raises(csv.Error, match=r"a\.csv, line 3: .*QUOTE_NONE"):
        list(given("a.csv", data).parse_csv(skip_lines=1))
    assert list(given("a.csv", data).parse_csv(skip_lines=1, quoting=csv.QUOTE_NONE))[1:] == [["2", '"b'], ["3", "c"]]
    assert list(given("a.csv", data).parse_csv(strict=False))[2:] == [["2", "b\n3,c\n"]]


def test_empty_rows_are_skipped_unless_quoted_or_asked_for():
    data = b'\n1,2\n \n,\n"",""\n'
    assert list(given("a", data).parse_csv()) == [["1", "2"], ["", ""]]
    assert list(given("a", data).parse_csv(strict=True)) == [[], ["1", "2"], [" "], ["", ""], ["", ""]]


@pytest.mark.parametrize("form", ["parse_csv", "parse_csv_as_dict"])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('x;y\n1,5;"a, b"\n', {"delimiter": ";"}),
        ("x\ty\n1,5\ta, b\n", {"delimiter": "\t"}),
        ("x|y\n1,5|a, b\n", {"delimiter": "|"}),
        ('Report\nx,y\n"1,5","a, b"\n', {"skip_lines": 1}),
        ('Report,\n,\nx,y\n"1,5","a, b"\n', {"skip_lines": 1}),
        ('# Exported: today\n# By: me\nx,y\n"1,5","a, b"\n', {"skip_lines": 2}),
        ('x, y\n"1,5", "a, b"\n', {"skipinitialspace": True}),
        ('x,y\n"1,5", "a, b"\n', {"skipinitialspace": True}),
    ],
)
def test_a_file_that_needs_an_argument_names_it_before_a_wrong_row(form, text, options):
    right = [["x", "y"], ["1,5", "a, b"]] if form == "parse_csv" else [{"x": "1,5", "y": "a, b"}]
    found = []
    with pytest.raises(csv.Error, match=rf"a\.csv, line \d.*`{next(iter(options))}"):
        found += getattr(given("a.csv", text.encode()), form)()
    assert found == right[: len(found)]
    assert list(getattr(given("a.csv", text.encode()), form)(**options)) == right


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"x,x\n1,2", "line 1: several columns are named 'x'.*`fieldnames`"),
        (b"Exported,today\nx,y,z\n", "line 2: .*`skip_lines`.*`restkey`"),
        (b"Exported,today,by,me\nx,y,z\n", "line 2: .*`skip_lines`.*`restval`"),
        (b"Image,,Text,\nw,x,y,z\n", "line 2: .*`skip_lines`"),
        (b"Image,,Text\nx,y,z\n1,2,3\n", "line 2: .*column that has no name.*`skip_lines`"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(data, problem):
    with pytest.raises(csv.Error, match=rf"a\.csv, {problem}"):
        next(iter(given("a.csv", data).parse_csv_as_dict()))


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
    with pytest.raises(csv.Error, match=r"a\.csv, line 2: .*QUOTE_NONE"):
        list(given("a.csv", data).parse_csv(delimiter=delimiter))
    assert list(given("a.csv", data).parse_csv(delimiter=delimiter, quoting=csv.QUOTE_NONE)) == rows
    assert len(list(given("a.csv", data).parse_csv(delimiter=delimiter, strict=False))) == 2
    # With the second quote at the end of a field, this is valid CSV.
    rows, data = table('a nail of 5"')
    with pytest.raises(csv.Error, match=r"a\.csv, line 2: quotes join .* next 99.*QUOTE_NONE"):
        list(given("a.csv", data).parse_csv(delimiter=delimiter))
    assert len(list(given("a.csv", data).parse_csv(delimiter=delimiter, strict=True))) == 2


@pytest.mark.parametrize(
    "text", ['1,"Sunset\n2,a nail of 5"\n', '"Sunset\na dog\na 5" nail\n', '1,"Sunset" at the pier\n']
)
def test_other_misplaced_quotes_are_refused(text):
    with pytest.raises(csv.Error, match=r"a\.csv, line 1: .*QUOTE_NONE"):
        list(given("a.csv", text.encode()).parse_csv())


@pytest.mark.parametrize(
    "field", ["12 Main St,\nSpringfield, IL,\nUSA", "One, two.\n\nThree, four.\nFive; six.", '{\n "a": 1,\n "b": 2\n}']
)
def test_ordinary_fields_of_several_lines_are_read(field):
    rows = [["id", "text"], ["1", field], ["2", "a;b|c"], ["3", 'say, "hi"']]
    assert list(given("a.csv", written(rows).encode()).parse_csv()) == rows


@pytest.mark.parametrize(
    "text",
    [
        "name;price, EUR\ntea;3\nrye;4\n",
        "1,5;2,5\n3,5;4,5\n",
        "\n\nname;price\ntea;3\n",
        "Export\nname;price\ntea;3\n",
        "a cat, asleep\t1\na dog\t2\n",
    ],
)
@pytest.mark.parametrize("options", [{}, {"dialect": "excel"}])
def test_a_comma_or_a_title_does_not_hide_another_separator(text, options):
    with pytest.raises(csv.Error, match=r"a\.csv.*delimiter='(;|\\t)'"):
        next(iter(given("a.csv", text.encode()).parse_csv(**options)))


def test_other_separators_inside_a_column_are_read():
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
        ("a,b\r\n1,2\r\n".encode("utf-16-le"), "`encoding=`"),
        ("名前,値段\n緑茶,三百\n".encode("utf-16-be"), "`encoding=`"),
        ("名前,値段\n緑茶,三百\n".encode("utf-16-le"), "`encoding=`"),
        ("a,b\n".encode("utf-32-le"), "`encoding=`"),
        (b"<!DOCTYPE html>\n<title>Sign in</title>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (random.Random(0).randbytes(5000), "`encoding=`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_table_is_named(tmp_path, mode, data, what):
    with pytest.raises((csv.Error, UnicodeDecodeError), match=rf"a\.csv.*{what}"):
        list(opened(tmp_path, {"a.csv": data}, mode).parse_csv())


def test_unmarked_utf16_is_read_when_declared_and_one_nul_is_data():
    assert list(given("a", "é,b\n".encode("utf-16-le")).parse_csv(encoding="utf-16-le")) == [["é", "b"]]
    assert list(given("a", b"id,name\n1,tea\0\n").readlines(decode=True, return_path=False))[1] == "1,tea\0"


@pytest.mark.parametrize(
    ("data", "options", "unnamed"),
    [(b",x,y\n0,1,2\n", {}, "0"), (b"x,,y\n1,,2\n", {}, ""), (b"x,,y\n1,0,2\n", {"strict": True}, "0")],
)
def test_an_index_a_spacer_or_a_declared_column_needs_no_name(data, options, unnamed):
    assert list(given("a.csv", data).parse_csv_as_dict(**options)) == [{"x": "1", "y": "2", "": unnamed}]
