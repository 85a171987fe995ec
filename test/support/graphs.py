"""The ways in which a pipe can hold another, for the tests of both graph walks."""

import collections
import copy
import copyreg
import dataclasses
import functools
import io
import operator
import types
import weakref

import cloudpickle
import numpy as np
import pandas as pd
import torch
from hypothesis import strategies as st
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper
from torch.utils.data.datapipes.iter import IterableWrapper


class Node(IterDataPipe):
    def __init__(self, *inputs, **attributes):
        vars(self).update({f"input{n}": value for n, value in enumerate(inputs)}, **attributes)

    def __iter__(self):
        yield from ()


class MapNode(MapDataPipe):
    __init__ = Node.__init__


class WithState(Node):
    def __getstate__(self):
        return self.state


class Plain:
    def __init__(self, *values):
        vars(self).update({f"value{n}": value for n, value in enumerate(values)})

    def method(self):
        pass


class SlottedBase:
    __slots__ = "alone"


class Slotted(SlottedBase):
    __slots__ = ("z_first", "__second", "unset")  # noqa: RUF023

    def __init__(self, first, second=None, *others):
        self.z_first, self.__second, self.alone = first, second, others


class Bag(Plain):
    """A collection that must be read through its attributes."""

    def __len__(self, *_):
        raise AssertionError("the walk ran a collection's own code")

    __iter__ = __contains__ = __len__


class ListWithAttribute(list):
    def __init__(self, *values):
        super().__init__(values[:-1])
        self.last = values[-1:]


class Reversing(Plain):
    """Its state is in another order than its attributes, and lacks the first."""

    def __getstate__(self):
        return list(vars(self).values())[:0:-1]


class Reducing(Plain):
    """Uses every part of the protocol, and leaves out its first attribute."""

    def __reduce__(self):
        _, *kept = vars(self).values()
        state, pairs, items, *arguments = [*kept, None, None, None]
        return Plain, tuple(arguments), state, iter([items]), iter([(0, pairs)])


class Rebuilt(Plain):
    def __reduce_ex__(self, protocol):
        return Plain, tuple(vars(self).values())


class Registered(Plain):
    """Pickled through `copyreg`, without its last attribute."""


copyreg.pickle(Registered, lambda value: (Plain, tuple(vars(value).values())[:-1]))


class Precooked(Plain):
    def __getstate__(self):
        return cloudpickle.dumps(vars(self))


class Weak:
    """Holds its values weakly, but pickles them."""

    def __init__(self, *values):
        self.references = list(map(weakref.ref, values))

    def __getstate__(self):
        return [reference() for reference in self.references]


class Text(str):
    pass


def carrying(carrier, *values):
    carrier.values = values
    return carrier


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    values: tuple


class AsksSuper(Node):
    def __getstate__(self):
        return {**super().__getstate__(), "connection": None}


class CopiesItsDict(Node):
    def __getstate__(self):
        return dict(vars(self))


class DeepCopies(Node):
    def __getstate__(self):
        return copy.deepcopy(super().__getstate__())


class CallsTheHook(Node):
    def __getstate__(self):
        state = tuple(vars(self).values())
        return IterDataPipe.getstate_hook(state) if IterDataPipe.getstate_hook else state


class MapAsksSuper(MapNode):
    def __getstate__(self):
        return {**super().__getstate__(), "connection": None}


class ReducedNode(Node):
    def __reduce__(self):
        return ReducedNode, tuple(vars(self).values())[::-1]


PIPES = [Node, MapNode, AsksSuper, MapAsksSuper, CopiesItsDict, CallsTheHook, ReducedNode]
Pair = collections.namedtuple("Pair", "first rest")


def identity(value, *_, **__):
    return value


def parity(number):
    return number % 2


def object_array(*values):
    array = np.empty(len(values), dtype=object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def reordered(*values):
    mapping = collections.OrderedDict(reversed(list(enumerate(values))))
    for key in range(len(values)):
        mapping.move_to_end(key)
    return mapping


def rows(count):
    return [{"id": n, "text": "words"} for n in range(count)]


COLLECTIONS = {
    "list": lambda *values: list(values),
    "tuple": lambda *values: values,
    "deque": lambda *values: collections.deque(values),
    "dict": lambda *values: dict(enumerate(values)),
    "ordered dict": reordered,
    "defaultdict": lambda *values: collections.defaultdict(list, enumerate(values)),
    "defaultdict's factory": lambda *values: collections.defaultdict(functools.partial(identity, values)),
    "user dict": lambda *values: collections.UserDict(enumerate(values)),
    "named tuple": lambda *values: Pair(values[0], values[1:]),
    "list subclass": ListWithAttribute,
    "custom collection": Bag,
    "object array": object_array,
    "record array": lambda *values: np.array([(1, Plain(*values))], dtype=[("n", int), ("value", object)]),
    "masked array": lambda *values: np.ma.array(object_array(*values)),
    "series": lambda *values: pd.Series(object_array(*map(Plain, values))),
    "data frame": lambda *values: pd.DataFrame({"weight": 0.5, "source": object_array(*map(Plain, values))}),
    "string": lambda *values: carrying(Text("a"), *values),
    "tensor": lambda *values: [carrying(torch.ones(1), *values)],
    "end of a table": lambda *values: [*rows(1100), dict(enumerate(values))],
    "array in a table": lambda *values: [*rows(1100), {"id": 0, "text": object_array(*values)}],
}
HOLDERS = {
    "plain object": Plain,
    "slotted object": Slotted,
    "namespace": lambda *values: types.SimpleNamespace(values=values),
    "bound method": lambda *values: Plain(*values).method,
    "built-in method": lambda *values: list(values).append,
    "partial": lambda *values: functools.partial(identity, values[0], rest=values[1:]),
    "list iterator": lambda *values: iter(list(values)),
    "tuple iterator": lambda *values: iter(values),
    "map iterator": lambda *values: map(identity, values),
    "frozen dataclass": lambda *values: Frozen(values),
    "exception": ValueError,
    "record row": lambda *values: np.array([(1, Plain(*values))], dtype=[("n", int), ("value", object)])[0],
    "method caller": lambda *values: operator.methodcaller("name", *values),
    "module": lambda *values: Plain(torch.nn.Sequential(carrying(torch.nn.Identity(), *values))),
    "file in memory": lambda *values: carrying(io.BytesIO(), *values),
    "own __reduce_ex__": Rebuilt,
}
# These hide or reorder what they hold.
SELECTIVE = {
    "own __getstate__": Reversing,
    "own __reduce__": Reducing,
    "copyreg": Registered,
    "method of one": lambda *values: Reversing(*values).method,
}


def with_global(pipe):
    return eval("lambda: [source for _ in 'a']", {"source": pipe})


def wrapped(pipe):
    return functools.wraps(identity)(lambda: pipe)


def of_a_local_class(pipe):
    class Local:
        @property
        def source(self):
            return pipe

    return Local()


# pickle refuses these.
CAPTURES = {
    "closure": lambda pipe: lambda: pipe,
    "closure of a closure": lambda pipe: (lambda inner: lambda: inner)(lambda: [pipe]),
    "default": lambda pipe: lambda source=pipe: source,
    "keyword default": lambda pipe: lambda *, source=pipe: source,
    "global": with_global,
    "wrapper with a borrowed name": wrapped,
    "partial of a closure": lambda pipe: functools.partial(lambda: pipe),
    "local class": of_a_local_class,
    "keys": lambda pipe: {pipe: 1}.keys(),
    "values": lambda pipe: {1: pipe}.values(),
    "items": lambda pipe: {1: pipe}.items(),
    "ordered values": lambda pipe: collections.OrderedDict(a=pipe).values(),
    "mapping proxy": lambda pipe: types.MappingProxyType({1: pipe}),
}


def shape(graph):
    """The graph as nested lists, which compare in order and by identity."""
    assert all(key == id(pipe) for key, (pipe, _) in graph.items())
    return [(key, shape(inputs)) for key, (_, inputs) in graph.items()]


@st.composite
def graphs(draw):
    """An acyclic graph whose pipes hold earlier pipes, and each other's data, in every way that both walks follow."""
    pipes, data = [IterableWrapper(range(3))], [None, 1, "text", b"bytes", identity, torch.ones(1), np.ones(2)]
    makers = st.sampled_from([*COLLECTIONS.values(), *HOLDERS.values(), *SELECTIVE.values()])

    def earlier(values):
        return values[-1 - draw(st.integers(0, len(values) - 1))]

    def value(depth):
        choice = draw(st.integers(0, 3 if depth else 1))
        if choice < 2:
            return earlier(data if choice else pipes)
        data.append(draw(makers)(*(value(depth - 1) for _ in range(draw(st.integers(1, 3))))))
        return data[-1]

    def values():
        return [value(depth=3) for _ in range(draw(st.integers(1, 3)))]

    def iterable():
        return earlier([pipe for pipe in pipes if isinstance(pipe, IterDataPipe)])

    loops = [[], Plain()]
    data += loops
    stages = [
        *(lambda node=node: node(*values()) for node in PIPES),
        lambda: WithState(earlier(pipes), state=values()),
        lambda: IterableWrapper(values()),
        lambda: iterable().shuffle(),
        lambda: iterable().zip(*iterable().fork(2)),
        lambda: iterable().mux(*iterable().demux(2, parity)),
        lambda: _IterDataPipeSerializationWrapper(iterable()),
    ]
    for _ in range(draw(st.integers(1, 5))):
        pipes.append(draw(st.sampled_from(stages))())
    # Only sources go into the cycles of data, so that the pipes form none.
    sources, pipes = pipes, [Node(), Node(), Node()]
    data[:] = loops
    loops[0] += values()
    loops[1].values = values()
    return Node(*values(), sources[-1])
