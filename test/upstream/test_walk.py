"""The walk of the two pull requests, beside torch's, with dill and without it."""

import collections
import functools
import sys
import threading
import types
import weakref

import cloudpickle
import pytest
from hypothesis import given, settings
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.graph import traverse_dps as torchs_walk

from support.graphs import CAPTURES, Node, Plain, graphs, shape
from support.programs import ROOT


@functools.cache
def load_walk(with_dill):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "dill", pytest.importorskip("dill") if with_dill else None)
        namespace = {"__name__": "walk"}
        exec((ROOT / "upstream/_traverse.py").read_text(), namespace)
    return namespace["traverse_dps"]


@pytest.fixture(params=[True, False], ids=["dill", "no dill"], scope="module")
def walk(request):
    return load_walk(request.param)


def inputs(walk, pipe):
    return [source for source, _ in walk(pipe)[id(pipe)][1].values()]


@settings(max_examples=60)
@given(pipe=graphs())
def test_generated_graphs_equal_torchs(walk, pipe):
    assert shape(walk(pipe)) == shape(torchs_walk(pipe))


@pytest.mark.parametrize("make", [*CAPTURES.values(), weakref.ref], ids=[*CAPTURES, "weak reference"])
def test_pipes_beside_and_behind_what_pickle_refuses(walk, make):
    first, source, last = Node(), Node(), Node()
    leaves = [threading.Lock(), (n for n in "ab"), memoryview(b"")]
    assert inputs(walk, Node([first, leaves, make(source), last])) == [first, source, last]


def test_a_closure_over_itself_and_over_its_pipe(walk):
    source = Node()

    def opener():
        return opener, pipe, source

    pipe = Node([opener])
    assert inputs(walk, pipe) == [source]


def test_with_dill_the_scripts_definitions_count_when_they_did(monkeypatch):
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    script.source = Node()
    exec("def opener(source=source): return source", vars(script))
    for held, expected in ([script.opener], []), ([script.opener, {}.values()], [script.source]):
        assert inputs(load_walk(True), Node(held)) == inputs(torchs_walk, Node(held)) == expected


def test_a_shuffle_buffer_is_not_read(walk):
    source = IterableWrapper([])
    pipe = source.shuffle()
    pipe._buffer.append(Node())
    assert inputs(walk, pipe) == [source]


class Meddler(Plain):
    """Changes its container each time that it is pickled, as another thread could."""

    def __reduce__(self):
        self.value0()
        return Plain, ()


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.deque, set])
def test_a_container_that_changes_in_mid_walk(walk, kind):
    source, container = Node(), kind()

    def add(value=None):
        value = value or object()
        if isinstance(container, dict):
            container[len(container)] = value
        else:
            (container.add if kind is set else container.append)(value)

    for value in Meddler(add), Plain(source), Meddler(add):
        add(value)
    assert inputs(walk, Node(container)) == [source]


def test_the_hooks_are_cleared_after_an_error(walk):
    class Failing(Node):
        def __getstate__(self):
            raise OSError("no state")

    with pytest.raises(OSError, match="no state"):
        walk(Failing())
    assert list(cloudpickle.loads(cloudpickle.dumps(IterableWrapper([1]).shuffle()))) == [1]
