"""The one way that a state takes into a loader: it is read, checked and fitted. Then the engine hands it out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata.dataloader2._blueprint import Blueprint
from torchdata.dataloader2._resume import migration, state
from torchdata.dataloader2._resume.fitting import Fitting
from torchdata.dataloader2._resume.records import Checkpoint, Layout


class Loaded(NamedTuple):
    graph: Blueprint
    checkpoint: Checkpoint
    # Whether the loader would now write the very state that it was given.
    is_unchanged: bool


def load(
    saved: Any,
    own_graph: Blueprint | None,
    layout_for: Callable[[Blueprint], Layout],
    restart_epoch: bool,
    fast_forward: bool | None,
) -> Loaded:
    """Raises a ValueError if the state does not fit. It runs code from the state only if there is no `own_graph`."""
    version, graph = state.version_of(saved), own_graph
    if graph is None:
        job = layout_for(Blueprint(None, False))
        graph = Blueprint.from_state([*state.entries_of(saved, job), saved][0][state.SERIALIZED_DATAPIPE_KEY_NAME])
    layout, old, damage = layout_for(graph), None, None
    try:
        if version in migration.VERSIONS:
            checkpoint = (old := migration.OldState(saved, layout)).read(graph)
        else:
            checkpoint = state.read(saved, layout)
    except Exception as error:
        damage = error
    if damage is not None or version not in (*migration.VERSIONS, state.FORMAT_VERSION):
        checkpoint, version = state.salvaged(saved, layout, damage, restart_epoch), None
    elif old is not None and not restart_epoch:
        old.check(graph, graph is own_graph)
    if graph is own_graph:
        checkpoint = state.only_data(checkpoint, with_text=True)
    fitted = Fitting(checkpoint, graph, layout, restart_epoch, fast_forward, graph is not own_graph).checkpoint()
    is_same = (version, checkpoint.layout, checkpoint.datapipe) == (state.FORMAT_VERSION, layout, graph.pickled())
    # What the ranks had told each other in a state with a graph may hold text.
    peers = fitted.peers if graph.pickled() is not None or checkpoint.datapipe is None else ()
    return Loaded(graph, fitted._replace(datapipe=graph.pickled(), peers=peers), is_same and not restart_epoch)
