"""What a worker and the dispatcher share: a graph, and the loop that runs it epoch after epoch."""

import pickle
import time
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._resume.carry import Carry
from torchdata.dataloader2._run.passes import Pass, call_each
from torchdata.dataloader2._workers.channel import Channel
from torchdata.dataloader2._workers.errors import RemoteError
from torchdata.dataloader2._workers.inbox import Abandoned
from torchdata.dataloader2._workers.protocol import Begin, Call, Report, Setup, Started, Summary
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.utils.worker import call_hook, process_reset_fn

_REPORT_SECONDS = 0.1


class Child:
    """Subclasses run an epoch in `_run`, and receive in `_receive`."""

    def __init__(self, name: str, section: int, setup: Setup, datapipe: Any, main: Channel) -> None:
        self._name, self._section, self._setup, self._main = name, section, setup, main
        self._datapipe = datapipe
        self._carry = Carry(datapipe, [setup.reset_fn])
        self._pass = Pass(())
        self._next: Begin | None = None
        self._is_paused = False
        self._next_report = 0.0

    def serve(self) -> None:
        """Returns only by raising `Closed`."""
        try:
            while True:
                self._serve_epoch()
        finally:
            self._pass.close()
            call_each(pipes_of(self._datapipe), "shutdown")

    def _serve_epoch(self) -> None:
        begin = None
        try:
            with suppress(Abandoned):
                while self._next is None:
                    self._receive(block=True)
            begin, self._next = self._next, None
            assert begin is not None
            self._run(begin)
        except Abandoned:
            pass
        except Exception as error:
            self._pass.failed(error)
            with suppress(Abandoned):
                self._fail(RemoteError.of(error, self._name))
        if begin is not None:
            self._leave()
            self._report(force=True)
            self._pass.settle()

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

    def _reset(self, begin: Begin, shared_seeds: bool) -> Started:
        self._is_paused = False
        if begin.changes is not None:
            self._carry.restore(begin.changes)
        before, old = self._summary(), self._datapipe
        self._datapipe = process_reset_fn(
            old,
            self._setup.info,
            SeedGenerator._from_state(begin.seeds),
            shared_seeds,
            begin.iter_reset_fn and pickle.loads(begin.iter_reset_fn),  # type: ignore[arg-type]
            self._setup.reset_fn,
        )
        self._pass = Pass(self._datapipe, self._section if begin.profile else None)
        reports = begin.profile or bool(self._carry) or bool(self._pass.caches)
        return Started(begin.epoch, before, self._datapipe is not old, reports)

    def _summary(self) -> Summary:
        return Summary(self._carry.changes(), self._pass.loaded_caches())

    def _report(self, force: bool = False) -> None:
        if self._pass.is_profiled and (force or time.monotonic() >= self._next_report):
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._main.send(Report(self._pass.news()))

    def _obey(self, call: Call) -> None:
        if call.action != "limit":
            self._is_paused = call.action == "pause"
            call_each(self._pass.pipes if self._is_paused else reversed(self._pass.pipes), call.action)
        self._datapipe = call_hook(call.fn and pickle.loads(call.fn), self._datapipe, *call.arguments)  # type: ignore[arg-type]
