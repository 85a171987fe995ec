"""Draws the graph of a pipe."""

from typing import TYPE_CHECKING, Any

from torchdata.datapipes._optional import require
from torchdata.datapipes._torch import ChildDataPipe
from torchdata.datapipes.utils.spacing import _Spacer
from torchdata.datapipes.utils.traverse import DataPipe, DataPipeGraph, traverse_dps

if TYPE_CHECKING:
    import graphviz


def to_graph(dp: DataPipe, *, debug: bool = False) -> "graphviz.Digraph":
    """Return a `graphviz.Digraph` with a box for each pipe that feeds `dp`, and an arrow for each flow of items.

    >>> print(to_graph(IterableWrapper(range(4)).batch(2)).source)
    digraph {...0 [label=Batcher ...1 [label=IterableWrapper ...1 -> 0...}

    The branches of `fork` and `demux` get boxes of their own only with `debug`. It needs the `graph` extra, and
    Graphviz's `dot` program to render.
    """
    library = require("graphviz", extra="graph", needed_by="to_graph")
    drawing = library.Digraph(node_attr={"shape": "box", "style": "filled", "fontname": "monospace", "fontsize": "10"})
    names: dict[int, str] = {}
    pending: list[tuple[DataPipeGraph, str | None]] = [(traverse_dps(dp), None)]
    while pending:
        graph, consumer = pending.pop()
        for key, (pipe, inputs) in graph.items():
            if type(pipe) in (ChildDataPipe, _Spacer) and not debug:
                pending.append((inputs, consumer))
                continue
            if key not in names:
                names[key] = str(len(names))
                color = "palegreen" if consumer is None else "gainsboro" if inputs else "lightblue"
                # Graphviz gives a meaning to backslashes, to <...> and to entities.
                drawing.node(names[key], library.escape(_label(pipe, debug).replace("&", "&amp;")), fillcolor=color)
                pending.append((inputs, names[key]))
            if consumer is not None:
                drawing.edge(names[key], consumer)
    return drawing


def _label(pipe: Any, debug: bool) -> str:
    name = type(pipe).__name__
    short = name.removesuffix("IterDataPipe").removesuffix("MapDataPipe")
    return (short if debug else short.lstrip("_")) or name
