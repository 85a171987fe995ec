"""Runs the readers here and in torchdata 0.9.0 on the same generated files."""

from support.programs import python

SCRIPT = r"""
import bz2, csv, gzip, io, lzma, random
from torch.utils.data.datapipes.utils.common import StreamWrapper
from torchdata.datapipes.iter import IterableWrapper
from support.archives import zip_bytes

def files(*items):
    return IterableWrapper([(name, StreamWrapper(stream)) for name, stream in items], deepcopy=False)

rng = random.Random(0)
for _ in range(200):
    text = "".join(rng.choices(["a", "é", " ", ",", "\n", "\n", "\r\n", '"x,\ny"'], k=rng.randrange(15)))
    def source():
        return files(("bytes", io.BytesIO(text.encode())), ("text", io.StringIO(text)))
    skip, flag, other = rng.randrange(2), rng.random() < 0.5, rng.random() < 0.5
    print(ascii(list(source().readlines(skip_lines=skip, strip_newline=flag, decode=other))))
    print(ascii(list(source().readlines(decode=True).map(str.strip, 1).lines_to_paragraphs())))
    print(ascii(list(source().parse_csv(skip_lines=skip, as_tuple=flag, quoting=csv.QUOTE_NONE, strict=False))))
    text = "h,i\n" + text.replace('"x', ',"x')
    print(ascii(list(source().parse_csv(return_path=other, strict=False))))
    print(ascii(list(source().parse_csv_as_dict(restkey="more", restval=None, strict=False))))

for method, name, data in [
    ("load_from_zip", "./d//a.zip", zip_bytes({"e/": b"", "./e/1.txt": b"1", "é": b""})),
    ("load_from_bz2", "a.txt.bz2", bz2.compress(b"1")),
    ("load_from_xz", "a.csv.xz", lzma.compress(b"1", lzma.FORMAT_ALONE)),
    ("decompress", "a.v1.tar.gz", gzip.compress(b"1")),
    ("extract", "a.tar.bz2", bz2.compress(b"1")),
]:
    print(ascii([(path, stream.read()) for path, stream in getattr(files((name, io.BytesIO(data))), method)()]))
"""


def test_same_items(old_torchdata, tmp_path):
    expected = python("-c", SCRIPT, path=[old_torchdata], cwd=tmp_path).stdout.splitlines()
    assert len(expected) == 1005
    assert python("-c", SCRIPT).stdout.splitlines() == expected
