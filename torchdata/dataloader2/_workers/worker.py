"""A worker process: runs its copy of the graph, and pushes the items to the main process."""

from collections.abc import Iterator
from typing import Any

from torchdata.dataloader2._run import profile
from torchdata.dataloader2._workers import channel, link
from torchdata.dataloader2._workers.child import Child
from torchdata.dataloader2._workers.errors import RemoteError
from torchdata.dataloader2._workers.inbox import Abandoned
from torchdata.dataloader2._workers.outbox import Outbox
from torchdata.dataloader2._workers.protocol import Begin, Credit, End, Failed, Setup
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.utils.worker import process_init_fn
from torchdata.datapipes import _ranks
from torchdata.datapipes._torch import set_worker_info


def _announce(setup: Setup, datapipe: Any, seed: int) -> None:
    set_worker_info(id=setup.info.worker_id, num_workers=setup.info.num_workers, seed=seed, dataset=datapipe)


class Worker(Child):
    def __init__(self, name: str, setup: Setup, main: channel.Channel, ends: list[link.End]) -> None:
        _ranks.loader_worker = setup.info.worker_id, setup.info.num_workers
        if setup.torch_worker_info:
            _announce(setup, setup.datapipe, setup.info.worker_id)
        self._inbox = setup.inbox
        if self._inbox is not None:
            self._inbox.connect(ends[1], setup.on_demand)
        super().__init__(name, profile.WORKER, setup, process_init_fn(setup.datapipe, setup.info, setup.init_fn), main)
        self._outbox = Outbox(main, ends[0], setup.on_demand)
        self._epoch = -1

    def _run(self, begin: Begin) -> None:
        self._epoch = begin.epoch
        outbox = self._outbox
        outbox.open(begin.epoch)
        if self._inbox is not None:
            self._inbox.open(begin.epoch)
        if self._setup.torch_worker_info:
            # The second seed is the one that torch's generator gets.
            seeds = SeedGenerator._from_state(begin.seeds or (0, 0, 0, 0))
            _announce(self._setup, self._datapipe, [seeds.generate_seed(), seeds.generate_seed()][1])
        self._main.send(self._reset(begin, shared_seeds=False))
        if not self._graph.fill_wanted_caches(self._show_life):
            self._push(self._graph.items(outbox.note))
        self._report(force=True)
        self._finish(End(begin.epoch, self._graph.end_report()))

    def _push(self, items: Iterator[Any]) -> None:
        put = self._outbox.put
        self._await_credit()
        for item in items:
            if put(item):
                del item
                self._outbox.flush()
                self._report()
                self._await_credit()

    def _await_credit(self) -> None:
        outbox = self._outbox
        self._receive(block=False)
        while not outbox.flush() or outbox.credit <= 0 or self._is_paused:
            self._receive(block=True)
        outbox.restart_clock()

    def _finish(self, last: End | Failed) -> None:
        self._leave()
        while not self._outbox.flush(last):
            self._receive(block=True)

    def _fail(self, error: RemoteError) -> None:
        self._finish(Failed(self._epoch, error))

    def _leave(self) -> None:
        if self._inbox is not None:
            self._inbox.close()

    def _receive(self, block: bool) -> None:
        if not self._main.messages and (block or channel.wait([self._main.fd], timeout=0)):
            self._main.read()
        for command in self._main.take():
            if isinstance(command, Begin):
                self._next = command
                raise Abandoned
            if isinstance(command, Credit):
                self._outbox.accept(command)
            else:
                self._obey(command)
