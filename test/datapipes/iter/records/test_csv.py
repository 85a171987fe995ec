import csv
import io

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from support.archives import Trickle, given, opened
from torchdata.datapipes.iter.records import csv_rows

pytestmark = pytest.mark.filterwarnings("error")
TABLES = st.lists(st.lists(st.text('aé ,"\r\n', max_size=4), max_size=4), max_size=5)


def written(rows, **options):
    out = io.StringIO(newline="")
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


@for_all(TABLES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 7))
def test_reads_what_csv_writes(rows, encoding, step):
    assert list(given("a", Trickle(written(rows).encode(encoding), step)).parse_csv()) == rows


@for_all(TABLES)
def test_dicts_are_those_of_dict_reader(rows):
    text = written([["x", "y"], *rows])
    for options in ({"restkey": None}, {"fieldnames": ["p"], "restkey": "more", "restval": "?"}):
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
    limit, field = csv.field_size_limit(), "x" * 3_000_000

    class Watching(io.StringIO):
        def __next__(self):
            assert csv.field_size_limit() == limit
            return super().__next__()

    assert list(given("a", Watching(f'1,"{field}"\n2,3')).parse_csv()) == [["1", field], ["2", "3"]]
    assert list(given("a", f"x\n{field}".encode()).parse_csv_as_dict()) == [{"x": field}]
    with pytest.raises(csv.Error, match="field limit"):
        list(csv.reader([field]))


def test_field_past_the_limit(monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_FIELD_CHARACTERS", 200_000)
    with pytest.raises(csv.Error, match=r"a\.csv, line 2: field larger than field limit \(200000\)"):
        list(given("a.csv", b'1\n"' + b"x\n" * 200_000).parse_csv())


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
        list(given("a.csv", data).parse_csv())
    assert list(given("a.csv", data).parse_csv(delimiter=separator)) == [["x, y", "z"]]
    assert len(list(given("a.csv", data).parse_csv(delimiter=","))) == 1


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
