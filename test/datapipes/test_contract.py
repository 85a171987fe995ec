"""What every pipe must do."""

import importlib
import pickle
import pickletools
import pkgutil

import pytest
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph import traverse_dps as torch_traverse_dps

import support.cases
from support.resources import no_leaks
from torchdata import datapipes
from torchdata.datapipes.utils.traverse import traverse_dps

CASES = [
    case
    for module in pkgutil.iter_modules(support.cases.__path__)
    for case in importlib.import_module(f"support.cases.{module.name}").CASES
]
PUBLIC_MODULES = {"torchdata.datapipes.iter", "torchdata.datapipes.map", "torchdata.datapipes.utils"}

every_pipe = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
pytestmark = pytest.mark.filterwarnings("ignore:Some child DataPipes", "ignore:.*inferred to be equal")


def items_of(pipe):
    return (pipe[index] for index in range(len(pipe))) if isinstance(pipe, MapDataPipe) else iter(pipe)


def one_pass(case, pipe):
    items = [case.read(item) for item in items_of(pipe)]
    assert len(items) >= 2
    return items if case.ordered else sorted(items, key=repr)


def shape(graph):
    return [(key, shape(inputs)) for key, (_, inputs) in graph.items()]


def test_every_public_pipe_has_a_case():
    modules = {"iter": datapipes.iter, "map": datapipes.map}
    pipes = {
        f"{kind}.{name}"
        for kind, module in modules.items()
        for name in module.__all__
        if isinstance(value := getattr(module, name), type) and value not in (IterDataPipe, MapDataPipe)
    }
    assert {case.name for case in CASES if "._" not in case.name} == pipes


@every_pipe
def test_passes_repeat_after_a_whole_one_and_after_a_break(case, request):
    pipe = case.build(request)
    next(items_of(pipe))
    first = one_pass(case, pipe)
    assert one_pass(case, pipe) == first
    abandoned = items_of(pipe)
    next(abandoned)
    assert one_pass(case, pipe) == first


@every_pipe
def test_pickles_before_during_and_after_a_pass(case, request):
    pipe = case.build(request)
    before = pickle.dumps(pipe)
    running = items_of(pipe)
    next(running)
    during = pickle.dumps(pipe)
    del running
    expected = one_pass(case, pipe)
    for pickled in (before, during, pickle.dumps(pipe)):
        assert one_pass(case, pickle.loads(pickled)) == expected


@every_pipe
def test_pickles_under_public_names(case, request):
    pickled = pickle.dumps(case.build(request), protocol=3)
    modules = {argument.split()[0] for opcode, argument, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"}
    assert modules
    assert {module for module in modules if module.startswith("torchdata")} <= PUBLIC_MODULES


@every_pipe
def test_length(case, request):
    pipe = case.build(request)
    if case.length is None:
        with pytest.raises(TypeError):
            len(pipe)
    else:
        assert len(pipe) == case.length == len(one_pass(case, pipe))


@every_pipe
def test_graph_is_the_one_that_torch_finds_and_a_pass_leaves_it_alone(case, request):
    pipe = case.build(request)
    expected = shape(torch_traverse_dps(pipe))
    assert shape(traverse_dps(pipe)) == expected
    running = items_of(pipe)
    next(running)
    assert shape(traverse_dps(pipe)) == expected


@every_pipe
def test_leaves_no_thread_or_file(case, request):
    pickled = pickle.dumps(case.build(request))
    # Libraries start their own threads on first use.
    one_pass(case, pickle.loads(pickled))
    with no_leaks(only_files=True):
        pipe = pickle.loads(pickled)
        one_pass(case, pipe)
        next(items_of(pipe))
        del pipe
