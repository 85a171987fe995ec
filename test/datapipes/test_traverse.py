import collections
import copy
import enum
import functools
import gc
import io
import itertools
import logging
import operator
import pickle
import sys
import tarfile
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper, _MapDataPipeSerializationWrapper
from torch.utils.data.datapipes.iter import IterableWrapper, Shuffler
from torch.utils.data.datapipes.map import SequenceWrapper
from torch.utils.data.datapipes.utils.common import StreamWrapper
from torch.utils.data.graph import traverse_dps as pickling_walk

from support.graphs import (
    CAPTURES,
    COLLECTIONS,
    HOLDERS,
    SELECTIVE,
    AsksSuper,
    CallsTheHook,
    CopiesItsDict,
    DeepCopies,
    MapAsksSuper,
    MapNode,
    Node,
    Pair,
    Plain,
    Precooked,
    Rebuilt,
    ReducedNode,
    Reversing,
    Weak,
    WithState,
    carrying,
    graphs,
    identity,
    parity,
    rows,
    shape,
)
from support.loaders import load
from torchdata.datapipes._base import Pipe
from torchdata.datapipes.utils.topology import upstream_of
from torchdata.datapipes.utils.traverse import traverse_dps

WALK = sys.modules["torchdata.datapipes.utils.traverse"]


def inputs(pipe, walk=traverse_dps):
    return list(walk(pipe)[id(pipe)][1])


def assert_inputs(pipe, *expected):
    """Both walks find these inputs, and agree on the rest of the graph."""
    assert inputs(pipe) == list(map(id, expected))
    assert shape(traverse_dps(pipe)) == shape(pickling_walk(pipe))


def work(pipe):
    """The lines of the walk's file that one walk runs, and the objects that it reads in bulk."""
    lines = objects = 0

    def count_line(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count_line if frame.f_code.co_filename == WALK.__file__ else None

    def count_referents(*holders):
        nonlocal objects
        referents = gc.get_referents(*holders)
        objects += len(holders) + len(referents)
        return referents

    traverse_dps(pipe)  # Fills the caches of types.
    previous = sys.gettrace()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WALK, "gc", types.SimpleNamespace(get_referents=count_referents))
        sys.settrace(count_line)
        try:
            traverse_dps(pipe)
        finally:
            sys.settrace(previous)
    assert lines
    return types.SimpleNamespace(lines=lines, objects=objects)


class TestEdges:
    @pytest.mark.parametrize("node", [Node, MapNode])
    def test_attributes_in_order_depth_first_and_once(self, node):
        a, b, c, d = Node(), MapNode(), Node(), Node()
        assert_inputs(node(c, [[a, c], b], a, d), c, a, b, d)

    @pytest.mark.parametrize("make", COLLECTIONS.values(), ids=COLLECTIONS)
    def test_collection(self, make):
        pipes = Node(), MapNode(), Node()
        pipe = Node(make(*pipes))
        gc.collect()  # Stops the collector from tracking some of these containers.
        assert_inputs(pipe, *pipes)

    @pytest.mark.parametrize("make", [set, frozenset, dict.fromkeys])
    def test_members_and_keys(self, make):
        members = make([Node(), Node(), Node()])
        assert_inputs(Node(members), *members)

    def test_keys_alternate_with_values(self):
        a, b, c, d = Node(), Node(), Node(), Node()
        assert_inputs(Node({a: b, c: d}), a, b, c, d)

    @pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
    def test_holder_counts_only_inside_a_collection(self, make):
        pipes = Node(), Node(), Node()
        assert_inputs(Node(make(*pipes)))
        assert_inputs(Node([Plain(make(*pipes))]), *pipes)

    @pytest.mark.parametrize("make", [weakref.ref, lambda pipe: (pipe for _ in range(1))])
    def test_what_pickle_cannot_follow_is_no_edge(self, make):
        hidden, source = Node(), Node()
        assert inputs(Node(make(hidden), [make(hidden), source])) == [id(source)]

    @pytest.mark.parametrize("make", SELECTIVE.values(), ids=SELECTIVE)
    def test_a_holder_is_followed_through_its_pickled_state(self, make):
        pipe = Node([make(*(Node() for _ in range(5)))])
        assert len(inputs(pipe)) == 4
        assert shape(traverse_dps(pipe)) == shape(pickling_walk(pipe))

    @pytest.mark.parametrize("make", [weakref.proxy, lambda pipe: [Weak(pipe)]])
    def test_weak_holders_that_pickle(self, make):
        source = Node()
        assert_inputs(Node(make(source)), source)

    def test_a_weak_proxy_without_a_target(self):
        source, dead = Node(), weakref.proxy(Plain())
        assert inputs(Node(dead, [dead], source)) == [id(source)]

    def test_a_holder_that_serializes_its_own_state(self):
        a, b = Node(Node()), Node()
        assert_inputs(Node([Precooked(a), Precooked(lambda: b)]), a, b)

    @pytest.mark.parametrize("size", [10, 10_000])
    @pytest.mark.parametrize("hidden", [False, True])
    def test_a_pipe_behind_more_data_than_a_bulk_search_reads(self, size, hidden):
        source, data = Node(), [Plain(n) for n in range(size)]
        deep = functools.reduce(lambda inner, _: Plain(inner), range(30), source)
        assert_inputs(Node([Reversing(data, deep) if hidden else Plain(data, deep)]), source)

    @pytest.mark.parametrize("make", CAPTURES.values(), ids=CAPTURES)
    def test_what_only_cloudpickle_can_copy_is_followed(self, make):
        first, source, last = Node(), Node(), Node()
        assert inputs(Node([first, make(source), last])) == [id(first), id(source), id(last)]
        pipe = IterableWrapper([make(source)]).map(identity)
        assert [stage for stage, _ in upstream_of(pipe)] == [source, pipe.datapipe, pipe]

    def test_a_view_gives_only_what_it_shows(self):
        key, value = Node(), Node()
        assert inputs(Node({key: value}.keys())) == [id(key)]
        assert inputs(Node({key: value}.values())) == [id(value)]

    def test_a_function_that_pickles_by_name_is_not_followed(self, monkeypatch):
        monkeypatch.setattr(identity, "__defaults__", (Node(),))
        assert_inputs(Node([identity]))

    def test_a_function_of_the_script_is_not_followed(self, monkeypatch):
        script = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", script)
        script.source = Node()
        exec("def named(): return source\nanonymous = lambda: source", vars(script))
        assert_inputs(Node([script.named]))
        assert inputs(Node([cloudpickle.loads(cloudpickle.dumps(script.named))])) == []
        assert inputs(Node([script.anonymous])) == [id(script.source)]

    @pytest.mark.parametrize("method", ["fork", "forkserver"])
    def test_workers_get_each_item_once_from_behind_a_closure(self, method):
        source = IterableWrapper(range(100)).shuffle()
        pipe = IterableWrapper([lambda: source], deepcopy=False).flatmap(operator.methodcaller("__call__"))
        with load(pipe.sharding_filter(), 2, method) as loader:
            assert sorted(loader) == list(range(100))

    def test_workers_get_each_item_once_from_a_pipe_that_a_stages_function_reads(self):
        source = IterableWrapper(range(100)).shuffle()
        with load(IterableWrapper([0]).flatmap(lambda _: source).sharding_filter()) as loader:
            assert sorted(loader) == sorted(loader) == list(range(100))

    def test_own_slots_are_no_edges(self):
        pipe = SlottedNode()
        pipe.hidden = Node()
        assert_inputs(pipe)

    def test_logger_is_a_leaf(self, monkeypatch):
        logger = logging.getLogger(__name__)
        monkeypatch.setattr(logger, "pipe", Node(), raising=False)
        assert_inputs(Node({"logger": logger}))

    def test_pipes_in_an_iterable_wrapper(self):
        a, b = Node(), Node()
        assert_inputs(IterableWrapper([a, 1, b]), a, b)

    @pytest.mark.parametrize(
        ("wrapper", "node"), [(_IterDataPipeSerializationWrapper, Node), (_MapDataPipeSerializationWrapper, MapNode)]
    )
    def test_serialization_wrapper(self, wrapper, node):
        inner = node(Node())
        assert_inputs(wrapper(inner), inner)

    def test_torchs_own_pipes(self):
        left, right = IterableWrapper(range(9)).shuffle().fork(2)
        even, odd = left.demux(2, parity)
        indexed = SequenceWrapper(range(3)).map(identity).shuffle()
        pipe = even.mux(odd.groupby(parity)).zip(right.batch(2).unbatch(), indexed).concat(indexed).sharding_filter()
        assert shape(traverse_dps(pipe)) == shape(pickling_walk(pipe))

    @pytest.mark.parametrize("value", [None, [Node()], iter(Node()), Node])
    def test_refuses_what_is_no_pipe(self, value):
        with pytest.raises(RuntimeError, match=f"Expected `IterDataPipe` or `MapDataPipe`.*{type(value).__name__}"):
            traverse_dps(value)


class SlottedNode(Node):
    __slots__ = ("hidden",)


class TestCustomState:
    def test_hides_and_adds(self):
        added = Node()
        assert_inputs(WithState(Node(), state={"source": added}), added)

    def test_created_pipes_get_ids_of_their_own(self):
        class Creating(Node):
            def __getstate__(self):
                return [[Creating2()], [Creating2()]]

        class Creating2(Node):
            def __getstate__(self):
                return [[Node()], [[1]], [Node()]]

        pipe = Creating()
        ((_, created),) = traverse_dps(pipe).values()
        assert [type(pipe) for pipe, _ in created.values()] == [Creating2] * 2
        assert len({key for _, further in created.values() for key in further}) == 4

    @pytest.mark.parametrize(
        "state",
        [
            identity,
            Plain,
            lambda pipe: (1, Plain(pipe)),
            lambda pipe: {"method": Plain(pipe).method},
            lambda pipe: {pipe: 0.5},
        ],
        ids=["pipe", "object", "object in a tuple", "method in a dict", "key"],
    )
    def test_a_state_that_bypasses_the_hook_is_not_filtered(self, state):
        source = Node()
        assert_inputs(WithState(state=state(source)), source)

    @pytest.mark.parametrize("node", [AsksSuper, MapAsksSuper, CallsTheHook])
    def test_a_state_that_goes_through_the_hook_is_filtered(self, node):
        source, module = Node(), Plain(Node())
        assert_inputs(node(source, module.method, module), source)

    def test_a_state_that_copies_its_inputs_gives_the_originals(self):
        source = Node(Node())
        assert_inputs(DeepCopies(source), source)

    def test_a_pipes_own_reduce(self):
        a, b = Node(), Node()
        assert_inputs(ReducedNode(a, Plain(b)), b, a)
        assert_inputs(OwnReduce(a, b), a)

    def test_a_state_that_deletes_a_filtered_attribute(self):
        class Deleting(Node):
            def __getstate__(self):
                state = super().__getstate__()
                del state["lock"], state["validation"]
                return state

        source = Node()
        pipe = Deleting(source, Plain(Node()), lock=threading.Lock(), validation=Node())
        assert inputs(pipe) == [id(source)]
        assert list(vars(pipe)) == ["input0", "input1", "lock", "validation"]

    def test_a_state_that_walks(self):
        class Walking(Node):
            def __getstate__(self):
                assert inputs(self.input0) == [id(self.input0.input0)]
                return {**super().__getstate__(), "input1": None}

        source = Node(Node())
        assert inputs(Walking(source, Node(), Plain(Node()))) == [id(source)]

    def test_our_state_is_filtered_and_has_no_run_state(self):
        pipe = Ours()
        pipe.source, pipe.holder, pipe.running = Node(), Plain(Node()), [Node()]
        assert_inputs(pipe, pipe.source)

    def test_attributes_serve_when_getstate_raises(self):
        source = Node()
        assert inputs(WithState(source, Plain(Node()))) == [id(source)]


class Ours(Pipe):
    _run_state = ("running",)


class AlwaysEqual(Node):
    __hash__ = None

    def __eq__(self, other):
        return True


class OwnReduce(Node):
    def __reduce_ex__(self, protocol):
        return OwnReduce, (self.input0,)


class Creator:
    def __getstate__(self):
        return [Node()]


class TestDifferencesFromTorch:
    def test_pipes_in_a_shuffle_buffer_are_items(self):
        source, item = Node(), Node()
        pipe = source.shuffle()
        pipe._buffer.append(item)
        assert inputs(pipe, pickling_walk) == [id(source), id(item)]
        assert inputs(pipe) == [id(source)]

    @pytest.mark.parametrize("node", [AlwaysEqual, OwnReduce])
    def test_no_pipe_is_skipped(self, node):
        source = Node()
        child = node(source)
        pipe = Node(child)
        assert inputs(pipe, pickling_walk) == [id(source)]
        assert shape(traverse_dps(pipe)) == [(id(pipe), [(id(child), [(id(source), [])])])]

    def test_a_cycle_loses_its_back_edge_only(self):
        source, child = Node(), Node()
        child.back = pipe = Node(child, source)
        assert shape(pickling_walk(pipe)) == [(id(pipe), [(id(child), [(id(source), [])]), (id(source), [])])]
        assert shape(traverse_dps(pipe)) == [(id(pipe), [(id(child), []), (id(source), [])])]

    def test_data_that_holds_no_pipe_is_not_asked_whether_it_makes_one(self):
        assert len(inputs(Node([Creator()]), pickling_walk)) == 1
        assert inputs(Node([Creator()])) == []

    def test_a_stream_is_not_asked(self):
        source = Node()
        pipe = Node([StreamWrapper(carrying(io.BytesIO(), source))])
        assert inputs(pipe, pickling_walk) == [id(source)]
        assert inputs(pipe) == []


class Endless:
    def __init__(self, pipe):
        self.pipe = pipe

    def __reduce__(self):
        return Plain, (Endless(self.pipe), Endless(self.pipe))


class Refusing(Plain):
    def __getstate__(self):
        raise RuntimeError("cannot be shared")


class TestNothingIsSerialized:
    def test_unpicklable_things_are_leaves(self, tmp_path):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.addfile(tarfile.TarInfo("empty"), io.BytesIO())
        with tarfile.open(tmp_path / "a.tar") as archive:
            source, member = Node(), archive.extractfile("empty")
            things = [member, StreamWrapper(member), archive, threading.Lock(), (n for n in "a"), memoryview(b""), sys]
            pipe = Node(things, source, *things)
            with pytest.raises((TypeError, pickle.PicklingError)):
                pickling_walk(pipe)
            assert inputs(pipe) == [id(source)]

    def test_data_that_holds_no_pipe_runs_none_of_its_code(self):
        calls = []

        def spy(*arguments):
            calls.append(arguments[1:])
            raise RuntimeError

        names = "reduce reduce_ex getstate getattribute iter len bool eq getitem contains".split()  # noqa: SIM905
        spies = {f"__{name}__": spy for name in names} | {"keys": spy, "values": spy, "items": spy, "copy": spy}
        bases = object, list, tuple, set, dict, collections.deque, collections.OrderedDict
        data, source = [type("Spy", (base,), spies)() for base in bases], Node()
        # The pipe keeps the bulk search from settling the matter.
        pipe = _IterDataPipeSerializationWrapper(Node([*data, source], *data))
        assert shape(traverse_dps(pipe)) == [(id(pipe), [(id(pipe._datapipe), [(id(source), [])])])]
        assert set(calls) == {("__class__",)}  # As `isinstance` asks.

    def test_a_holder_that_cannot_be_pickled_is_a_leaf(self):
        a, b = Node(), Node()
        assert inputs(Node([a, Refusing(Node()), Plain(b)])) == [id(a), id(b)]

    def test_a_state_without_end_is_an_error(self):
        with pytest.raises(RecursionError):
            traverse_dps(Node([Endless(Node())]))

    @pytest.mark.parametrize("place", [identity, Plain, Rebuilt, lambda table: pd.Series(table)])
    def test_rows_beside_a_pipe_are_not_asked(self, place):
        asked = []

        class Row(Plain):
            def __reduce__(self):
                asked.append(self)
                return Plain, ()

        source, table = Node(), [Row(n, ["text"]) for n in range(5000)]
        table[2500] = Plain(source)
        assert inputs(Node([place([*table, source])])) == [id(source)]
        assert not asked

    def test_a_broken_proxy_is_a_leaf(self):
        class Proxy:
            @property
            def __dict__(self):
                raise RuntimeError("not bound yet")

        source = Node()
        assert inputs(Node([Proxy(), source])) == [id(source)]

    def test_a_running_pass_is_not_disturbed(self):
        pipe = IterableWrapper(range(50)).shuffle(buffer_size=10).batch(2)
        torch.manual_seed(0)
        expected = list(pipe)
        torch.manual_seed(0)
        assert [batch for batch in pipe if traverse_dps(pipe)] == expected


class Pausing(Node):
    def __getstate__(self):
        self.inside.set()
        assert self.finish.wait(60)
        return super().__getstate__()


class TestThreads:
    def test_other_threads_can_walk_and_pickle_in_the_middle_of_a_walk(self):
        inside, finish, other = threading.Event(), threading.Event(), IterableWrapper([1, 2]).map(identity)
        with ThreadPoolExecutor(1) as pool:
            paused = pool.submit(inputs, Pausing(other, Plain(Node()), inside=inside, finish=finish))
            try:
                assert inside.wait(60)
                assert IterDataPipe.getstate_hook is IterDataPipe.reduce_ex_hook is None
                assert list(pickle.loads(pickle.dumps(other))) == [1, 2]
                assert_inputs(other, other.datapipe)
            finally:
                finish.set()
        assert paused.result() == [id(other)]

    def test_a_walk_in_the_middle_of_torchs_disturbs_neither(self):
        inside, finish, source, other = threading.Event(), threading.Event(), Node(), Node()
        with ThreadPoolExecutor(1) as pool:
            paused = pool.submit(inputs, Pausing(other, inside=inside, finish=finish), pickling_walk)
            try:
                assert inside.wait(60)
                assert inputs(AsksSuper(source, Plain(Node()))) == [id(source)]
            finally:
                finish.set()
        assert paused.result() == [id(other)]

    def test_threads_that_walk_at_once_agree(self):
        source = Node()
        pipe = chain(20, lambda inner: AsksSuper(inner, Plain(Node()), CopiesItsDict(Plain(source))))
        expected, interval = shape(pickling_walk(pipe)), sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(4) as pool:
                assert all(shape(graph) == expected for graph in pool.map(traverse_dps, [pipe] * 100))
        finally:
            sys.setswitchinterval(interval)

    def test_pickling_is_as_before_after_a_walk_that_was_interrupted(self):
        class Interrupted(Node):
            def __getstate__(self):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            traverse_dps(Interrupted())
        assert list(pickle.loads(pickle.dumps(IterableWrapper([1, 2]).map(identity)))) == [1, 2]

    def test_containers_may_change_during_a_walk(self):
        # An enum hashes in Python code, during which the other thread can run.
        keys = list(enum.Enum("Key", [f"k{n}" for n in range(200)]))
        source, holder, done = Node(), Plain(), threading.Event()
        queue, members = collections.deque(maxlen=50), set()
        mappings = [{}, collections.OrderedDict(), collections.defaultdict(list), vars(holder)]
        pipe = Node(source, queue, members, *mappings[:-1], [holder, source])

        def churn():
            for n in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                queue.append([source])
                members.symmetric_difference_update({(n % 50, source)})
                vars(pipe).pop("extra", None) or vars(pipe).update(extra=1)
                for mapping in mappings:
                    mapping[keys[n % 200]] = [source]
                    mapping.pop(keys[(n - 50) % 200], None)

        interval = sys.getswitchinterval()
        with ThreadPoolExecutor(1) as pool:
            sys.setswitchinterval(1e-5)
            churning = pool.submit(churn)
            try:
                assert all(inputs(pipe) == [id(source)] for _ in range(150))
            finally:
                done.set()
                sys.setswitchinterval(interval)
        churning.result()


def chain(length, link=Node):
    return functools.reduce(lambda pipe, _: link(pipe), range(length), Node())


def diamond(pipe):
    return Node(Node(pipe), Node(pipe))


class TestShapes:
    def test_a_diamond_is_listed_under_each_parent(self):
        pipe = chain(3, diamond)
        assert_inputs(pipe, pipe.input0, pipe.input1)

    def test_chain_of_2000(self):
        graph, length = traverse_dps(chain(2000, lambda pipe: pipe.map(identity))), 0
        while graph:
            ((_, graph),) = graph.values()
            length += 1
        assert length == 2001

    def test_containers_nested_5000_deep(self):
        source = Node()
        assert inputs(Node(functools.reduce(lambda inner, _: [inner], range(5000), source))) == [id(source)]

    def test_a_pipe_that_holds_itself(self):
        pipe = Node()
        pipe.me, pipe.methods = pipe, [pipe.reset]
        assert_inputs(pipe)

    def test_cyclic_data(self):
        source, barren, loop = Node(), [], []
        barren.append(Plain(barren))
        loop += [[loop], source]
        assert_inputs(Node(barren, loop), source)

    @pytest.mark.parametrize("make", [lambda *values: values, Pair, Rebuilt])
    def test_a_cycle_through_an_object_that_is_built_from_its_parts(self, make):
        a, b, inner = Node(), Node(), []
        outer = make(inner, a)
        inner += [[outer], b]
        assert_inputs(Node([outer]), a, b)

    def test_data_that_leads_to_a_pipe_only_through_its_container(self):
        source, outer = Node(), []
        inner = [outer]
        outer += [inner, source]
        second = Node(inner)
        assert_inputs(Node(outer, second), source, second)
        assert inputs(second) == [id(source)]


def filled(pipe, count=1):
    """`pipe`, in the middle of a pass."""
    items = iter(pipe)
    collections.deque(itertools.islice(items, count), maxlen=0)
    return Node(pipe, items)


def records(count):
    return IterableWrapper(range(count)).map(lambda n: {"n": n, "tags": [Plain(n)]})


class NestingShuffler(Shuffler):
    def __getstate__(self):
        return {"base": super().__getstate__(), "everything": copy.copy(vars(self))}


class UnpicklableShuffler(Shuffler):
    def __getstate__(self):
        raise TypeError


BUFFERED = {
    "shuffle": lambda size: filled(records(2 * size).shuffle(buffer_size=size)),
    "shuffle with own state": lambda size: filled(NestingShuffler(records(2 * size), buffer_size=size)),
    "shuffle with no state": lambda size: filled(UnpicklableShuffler(records(2 * size), buffer_size=size)),
    "map-style shuffle": lambda size: filled(SequenceWrapper(range(size)).shuffle()),
    "fork": lambda size: filled(records(2 * size).fork(2, buffer_size=size)[0], size),
    "demux": lambda size: filled(records(2 * size).demux(2, lambda r: int(r["n"] >= size), buffer_size=size)[1]),
    "groupby": lambda size: filled(records(2 * size).groupby(lambda r: r["n"], buffer_size=size)),
}


class Hiding(Plain):
    def __getstate__(self):
        return {}


def shared_by_pipes(size):
    table = [Plain(n) for n in range(size)]
    return chain(size, lambda pipe: Node(pipe, [table]))


def large_table_shared_by_pipes(size):
    table = rows(50 * size)
    return chain(size // 10, lambda pipe: Node(pipe, [table]))


def shared_by_rows(size):
    vocabulary = dict.fromkeys(range(size))
    return Node([{"vocabulary": vocabulary} for _ in range(size)])


def rows_that_know_their_table(size):
    table = []
    table += [*(Plain(table) for _ in range(size)), [[Node()]]]
    return Node(table)


GROWING = {
    "chain": chain,
    "diamonds": lambda size: chain(size, diamond),
    "nested lists": lambda size: Node(functools.reduce(lambda inner, _: [inner], range(size), Node())),
    "diamonds of data": lambda size: Node(functools.reduce(lambda inner, _: (inner, inner), range(size), Node())),
    "one row many times": lambda size: Node([list(range(size))] * size),
    "nested lists with siblings": lambda size: Node(functools.reduce(lambda x, n: [[n], x], range(size), Node())),
    "one nested row many times": lambda size: Node([[[[n] for n in range(size)]]] * size),
    "a table shared by pipes": shared_by_pipes,
    "a large table shared by pipes": large_table_shared_by_pipes,
    "a dict shared by rows": shared_by_rows,
    "rows that know their table": rows_that_know_their_table,
}


@pytest.mark.filterwarnings("ignore:Local function is not supported by pickle")
class TestCost:
    @pytest.mark.parametrize("make", BUFFERED.values(), ids=BUFFERED)
    def test_does_not_grow_with_a_buffer(self, make):
        assert work(make(3000)) == work(make(30))

    @pytest.mark.parametrize("hide", [lambda index: Node([Reversing(index)]), lambda index: AsksSuper(Plain(index))])
    def test_does_not_grow_with_data_that_is_not_pickled(self, hide):
        assert work(hide(rows(20_000))) == work(hide(rows(5000)))

    @pytest.mark.parametrize("make", GROWING.values(), ids=GROWING)
    def test_is_linear(self, make):
        small, large = work(make(100)), work(make(400))
        assert large.lines <= 4.5 * small.lines
        assert large.objects <= 4.5 * small.objects

    @pytest.mark.parametrize(
        "row", [identity, lambda n: {"n": n}, lambda n: (n, [n, (n,)]), Plain, lambda n: [Path(str(n)), np.int8(1)]]
    )
    def test_a_table_takes_no_python_code_per_row(self, row):
        table = [row(n) for n in range(10_000)]
        assert work(Node([*([Node(), [0] * 40] for _ in range(10)), table])).lines < len(table)

    def test_deeply_nested_rows_take_no_python_code_each(self):
        table = [functools.reduce(lambda inner, _: {"replies": [inner]}, range(20), n) for n in range(5000)]
        done = work(Node(table))
        assert done.lines < 3 * len(table) and done.objects < 100 * len(table)

    @pytest.mark.parametrize("hidden", [[0] * 1_000_000, Node()], ids=["index", "pipe"])
    def test_rows_that_leave_something_out_are_asked_in_bulk(self, hidden):
        table = [Hiding(hidden) for _ in range(5000)]
        done = work(Node(table))
        assert done.lines < len(table) and done.objects < 10 * len(table)


@settings(max_examples=250)
@given(graphs())
def test_generated_graphs_equal_torchs(pipe):
    assert shape(traverse_dps(pipe)) == shape(pickling_walk(pipe))
