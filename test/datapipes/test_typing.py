"""Type checkers know the functional forms."""

import ast
import re
import runpy

import pytest
from torch.utils.data import IterDataPipe, MapDataPipe

from support.programs import ROOT, python

TOOL = runpy.run_path(str(ROOT / "tools" / "write_forms_stub.py"))
# Each line that a checker must reject ends with the code of its error.
PROGRAM = """
from typing import Any

import torch.utils.data
from typing_extensions import assert_type

import torchdata.datapipes as dp
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import FileLister, Header, IterableWrapper, IterDataPipe
from torchdata.datapipes.map import MapDataPipe, SequenceWrapper


class Mine(IterDataPipe[int]): ...


def takes_any(pipe: torch.utils.data.IterDataPipe[Any]) -> None: ...


samples = FileLister(".", masks="*.tar").open_files("b").load_from_tar().webdataset()
samples = samples.shuffle(buffer_size=50).sharding_filter().header(5).map(str).prefetch(2)
assert_type(dp.iter.IterableWrapper([1]).batch(2).cycle().fork(2)[0].flatmap(), IterDataPipe[Any])
assert_type(samples.enumerate().to_map_datapipe().map(str).unzip(2), list[MapDataPipe[Any]])
assert_type(SequenceWrapper("ab").in_memory_cache().to_iter_datapipe().repeat(2), IterDataPipe[Any])
train, test = samples.random_split({"train": 9, "test": 1}, seed=0)
takes_any(samples.zip_longest(torch.utils.data.datapipes.iter.IterableWrapper([]), fill_value=0))
assert_type(samples.random_split({"train": 1}, seed=0, target="train"), Any)
print(samples.groupby(len, keep_key=True).mux_longest(samples, samples).memory_cell(3).routed_decode(key_fn=str))
print(len(samples), list(samples), DataLoader2(samples), samples.registered_elsewhere())

samples.header("5")  # arg-type
samples.map(str).load_from_tar(on_error="skip")  # arg-type
FileLister(".").open_files("b").load_from_tar().webdataset(1)  # call-arg
IterableWrapper([1]).parse_csv(skip_lines=None)  # arg-type
Header(samples).repeat()  # call-arg
Mine().cycle("twice")  # arg-type
samples.batch("2")  # arg-type
SequenceWrapper("ab").map(str).unzip("2")  # arg-type
samples.random_split({"train": 1})  # call-arg
samples.zip_longest("ab")  # arg-type
samples.prefetch(size=2)  # call-arg
"""


def test_the_stub_is_up_to_date():
    written, current = (ast.dump(ast.parse(text)) for text in (TOOL["STUB"].read_text(), TOOL["stub_text"]()))
    is_current = written == current
    assert is_current, "Run `python tools/write_forms_stub.py`."


@pytest.mark.parametrize("base", [IterDataPipe, MapDataPipe])
def test_the_stub_has_every_form(base):
    (cls,) = (node for node in ast.parse(TOOL["STUB"].read_text()).body if getattr(node, "name", "") == base.__name__)
    forms = {name for name in base.functions if not name.startswith("_")} - {"trace_as_dataframe"}
    assert forms <= {member.targets[0].id for member in cls.body if isinstance(member, ast.Assign)}


@pytest.mark.timeout(400)
def test_mypy_accepts_right_calls_and_rejects_wrong_ones(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # From the checkout and with no option, so that the cache of `./run lint` serves.
    report = python("-m", "mypy", program, cwd=ROOT, check=False, timeout=380).stdout
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(str(number), line.partition("  # ")[2]) for number, line in lines if "  # " in line]
    assert re.findall(r"program\.py:(\d+): error: .*\[([\w-]+)\]$", report, re.MULTILINE) == expected, report
