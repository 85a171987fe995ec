"""What a worker and the dispatcher share: a graph, and the loop that runs it epoch after epoch."""

import pickle
import time
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._resume.process import ProcessGraph
from torchdata.dataloader2._run.passes import Pass, call_each
from torchdata.dataloader2._workers.channel import Channel
from torchdata.dataloader2._workers.errors import RemoteError
from torchdata.dataloader2._workers.inbox import Abandoned
from torchdata.dataloader2._workers.protocol import Alive, Begin, Call, End, Failed, Report, Setup, Started
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.utils.worker import call_hook, process_reset_fn

_REPORT_SECONDS = 0.1


class Child:
    """Subclasses run an epoch in `_run`, and receive in `_receive`."""

    def __init__(self, name: str, section: int, setup: Setup, datapipe: Any, main: Channel) -> None:
        self._name, self._section, self._setup, self._main = name, section, setup, main
        self._datapipe = datapipe
        self._graph = ProcessGraph(datapipe, [setup.reset_fn])
        self._next_sign_of_life = 0.0
        self._is_profiled = False
        self._next: Begin | None = None
        self._is_paused = False
        self._next_report = 0.0

    def serve(self) -> None:
        """Returns only by raising `Closed`."""
        try:
            while True:
                self._serve_epoch()
        finally:
            self._graph.run.close()
            call_each(pipes_of(self._datapipe), "shutdown")

    def _serve_epoch(self) -> None:
        begin = None
        try:
            with suppress(Abandoned):
                while self._next is None:
                    self._receive(block=True)
            begin, self._next = self._next, None
            assert begin is not None
            if begin.seeds is None:
                self._conclude(begin)
                return
            self._run(begin)
        except Abandoned:
            pass
        except Exception as error:
            self._graph.run.failed(error)
            with suppress(Abandoned):
                self._fail(RemoteError.of(error, self._name))
        if begin is not None:
            self._leave()
            self._report(force=True)
            self._graph.close()

    def _run(self, begin: Begin) -> None:
        raise NotImplementedError

    def _receive(self, block: bool) -> None:
        """Act on the messages that have come. Raises `Abandoned` once the next epoch is called for."""
        raise NotImplementedError

    def _fail(self, error: RemoteError) -> None:
        """Report `error`, after the items that came before it."""
        raise NotImplementedError

    def _leave(self) -> None:
        """Tell the other children that this one has left the epoch."""
        raise NotImplementedError

    def _conclude(self, begin: Begin) -> None:
        try:
            self._main.send(End(begin.epoch, self._graph.end_report(begin.start)))
        except Exception as error:
            self._main.send(Failed(begin.epoch, RemoteError.of(error, self._name)))

    def _reset(self, begin: Begin, shared_seeds: bool) -> Started:
        """Seed the graph, and bring it to the place that `begin` names."""
        assert begin.seeds is not None
        self._is_paused, self._is_profiled, old = False, begin.profile, self._datapipe
        self._graph.prepare(begin.start)
        self._datapipe = process_reset_fn(
            old,
            self._setup.info,
            SeedGenerator._from_state(begin.seeds),
            shared_seeds,
            begin.iter_reset_fn and pickle.loads(begin.iter_reset_fn),  # type: ignore[arg-type]
            self._setup.reset_fn,
        )
        run = Pass(self._datapipe, self._section if begin.profile else None)
        report = self._graph.open(run, begin.start, self._datapipe is not old, self._show_life)
        return Started(begin.epoch, report, begin.profile or report.has_memory)

    def _show_life(self) -> None:
        if self._setup.timeout is not None and time.monotonic() >= self._next_sign_of_life:
            self._next_sign_of_life = time.monotonic() + self._setup.timeout / 10
            self._main.send(Alive())

    def _report(self, force: bool = False) -> None:
        if self._is_profiled and (force or time.monotonic() >= self._next_report):
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._main.send(Report(self._graph.run.news() or []))

    def _obey(self, call: Call) -> None:
        if call.action != "limit":
            self._is_paused = call.action == "pause"
            pipes = pipes_of(self._datapipe)
            call_each(pipes if self._is_paused else reversed(pipes), call.action)
        self._datapipe = call_hook(call.fn and pickle.loads(call.fn), self._datapipe, *call.arguments)  # type: ignore[arg-type]
