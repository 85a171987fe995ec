import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from support.cases.items import numbers
from support.sources import Counting
from torchdata.datapipes.utils import to_graph

pytest.importorskip("graphviz")
needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz's dot program")


def arrows(drawing):
    parsed = json.loads(drawing.pipe("dot_json"))
    labels = [node["label"] for node in parsed["objects"]]
    return sorted((labels[edge["tail"]], labels[edge["head"]]) for edge in parsed["edges"])


@needs_dot
def test_the_branches_of_a_fork_are_shown_only_for_debugging():
    left, right = numbers().fork(2)
    pipe = left.zip(right.header(2))
    assert arrows(to_graph(pipe)) == [
        ("Forker", "Header"),
        ("Forker", "Zipper"),
        ("Header", "Zipper"),
        ("IterableWrapper", "Forker"),
    ]
    assert arrows(to_graph(pipe, debug=True)).count(("_Forker", "_ChildDataPipe")) == 2
    assert arrows(to_graph(left)) == [("IterableWrapper", "Forker")]


@needs_dot
@pytest.mark.parametrize("name", ["<b>bold</b>", 'a"] ; x -> y', "a\\nb\\N\\", "R&amp;D", "a:b", "node", "数据"])
def test_labels_stay_text(name):
    svg = to_graph(type(name, (Counting,), {})()).pipe("svg")
    assert [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")] == [name]


def test_a_chain_of_diamonds_is_drawn_once():
    pipe = numbers()
    for _ in range(60):
        left, right = pipe.fork(2)
        pipe = left.zip(right)
    assert to_graph(pipe).source.count("->") == 180


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ModuleNotFoundError, match="'graph' extra"):
        to_graph(numbers())


@needs_dot
def test_stages_that_only_keep_a_depth_are_not_shown():
    assert arrows(to_graph(numbers().max_token_bucketize(9, abs))) == [("IterableWrapper", "MaxTokenBucketizer")]
