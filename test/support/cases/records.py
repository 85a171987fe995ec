from support.archives import opened
from support.contract import Case


def files(request, content, mode="b"):
    return opened(request.getfixturevalue("tmp_path"), {"a": content, "b": content}, mode)


CASES = [
    Case("iter.LineReader", lambda request: files(request, b"1\n2\n").readlines()),
    Case("iter.ParagraphAggregator", lambda request: files(request, b"1\n2\n\n3").readlines().lines_to_paragraphs()),
    Case("iter.CSVParser", lambda request: files(request, b"x,y\n1,2\n", "t").parse_csv()),
    Case("iter.CSVDictParser", lambda request: files(request, b"x,y\n1,2\n3,4\n").parse_csv_as_dict()),
    Case("iter.JsonParser", lambda request: files(request, b"[1, 2]").parse_json_files()),
]
