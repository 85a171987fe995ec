"""What the processes say to each other.

    main ── Begin, Credit, Call ──▶ worker ── Credit, Done ──▶ dispatcher
    main ◀── Started, Items, End ── worker ◀── Items, End ──── dispatcher
    main ── Begin, Call, Probe ──▶ dispatcher ── Started, End, Stuck ──▶ main

A child is idle until `Begin`. It resets its graph, answers `Started`, and sends `Items`, one message for each credit,
until `End` or `Failed`; then it is idle again. A `Begin` ends whatever epoch is under way, and receivers drop the
messages of earlier epochs. There is no command to stop: the main process closes its end of the link, as its death does.

What resuming needs travels as `start` one way, and as `report` and `notes` the other, all unread.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torchdata.dataloader2._run.profile import Row
from torchdata.dataloader2._workers.errors import RemoteError
from torchdata.dataloader2.random.seed_generator import SeedState
from torchdata.dataloader2.utils.worker import InitFn, ResetFn, WorkerInfo

# How many messages the dispatcher may send ahead to each worker.
DISPATCH_WINDOW = 4


@dataclass
class Setup:
    """A child's first message, or its argument under fork."""

    info: WorkerInfo
    datapipe: Any
    # The pipe in a worker's graph that stands for the dispatched branch.
    inbox: Any
    init_fn: InitFn | None
    reset_fn: ResetFn | None
    # Whether to make each item only once it is wanted.
    on_demand: bool
    # How long the main process waits for a sign of life.
    timeout: float | None
    # Whether torch's `get_worker_info` is to answer.
    torch_worker_info: bool


class Begin(NamedTuple):
    epoch: int
    # None to start nothing, and only answer `End` for the epoch before.
    seeds: SeedState | None
    # Pickled, so that a failure to load it is reported like any other.
    iter_reset_fn: bytes | None
    profile: bool
    start: Any


class Credit(NamedTuple):
    """Permits more messages, and hands back the blocks of shared memory that the consumer has dropped."""

    epoch: int
    messages: int
    freed: list[int]


class Call(NamedTuple):
    """Pauses, resumes or limits the graph."""

    action: str
    fn: bytes | None
    arguments: tuple[Any, ...] = ()


class Done(NamedTuple):
    """The worker needs no more items in this epoch."""

    epoch: int


class Probe(NamedTuple):
    """The main process has long waited for one worker, while others wait for it. Is the dispatcher the cause?"""

    epoch: int
    awaited: int
    stalled: list[int]


class Stuck(NamedTuple):
    """Yes: the awaited worker starves, because the next item is for a stalled one whose backlog is full."""

    epoch: int
    awaited: int
    full: int
    backlog: int


class Alive(NamedTuple):
    """Sent while there is nothing else to show for the time that passes."""


class Started(NamedTuple):
    epoch: int
    report: Any
    # Whether `End` may tell anything new.
    reports: bool


class Items(NamedTuple):
    epoch: int
    entries: list[Any]
    notes: list[Any]


class End(NamedTuple):
    epoch: int
    report: Any = None


class Failed(NamedTuple):
    # None if the child could not be set up. No error: the dispatcher has left this epoch.
    epoch: int | None
    error: RemoteError | None


class Report(NamedTuple):
    rows: list[Row]
