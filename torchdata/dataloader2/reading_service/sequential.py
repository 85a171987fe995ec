"""Several reading services as one."""

import pickle
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchdata.dataloader2._resume.values import load_data
from torchdata.dataloader2.graph import DataPipe
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.interface import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
)
from torchdata.dataloader2.utils.worker import GraphFn


def members(service: Any) -> list[Any]:
    """The single services that `service` consists of. A sequence that saves a state of its own counts as one."""
    if getattr(type(service), "checkpoint", None) is SequentialReadingService.checkpoint:
        return [member for part in service.reading_services for member in members(part)]
    return [] if service is None else [service]


def is_built_in(service: Any) -> bool:
    """Whether all of `service` is ours, so that the loader knows what it does."""
    if type(service) is SequentialReadingService:
        return all(map(is_built_in, service.reading_services))
    return service is None or type(service).__module__.startswith(f"{__package__}.")


class SequentialReadingService(CheckpointableReadingServiceInterface):
    """Applies each service to what the one before it returns, and finalizes them in reverse."""

    def __init__(self, *reading_services: ReadingServiceInterface) -> None:
        self.reading_services: tuple[Any, ...] = reading_services

    def initialize(self, datapipe: DataPipe) -> DataPipe:
        for service in self.reading_services:
            datapipe = service.initialize(datapipe)
        return datapipe

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphFn | None = None
    ) -> GraphFn | None:
        for service in self.reading_services:
            iter_reset_fn = service.initialize_iteration(seed_generator=seed_generator, iter_reset_fn=iter_reset_fn)
        return iter_reset_fn

    def finalize_iteration(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize_iteration()

    def finalize(self) -> None:
        # One that fails must not leave the others' processes running.
        with ExitStack() as stack:
            for service in self.reading_services:
                stack.callback(service.finalize)

    def checkpoint(self) -> bytes:
        """A pickled list of the services' states, with `b""` for a service that has none."""
        return pickle.dumps(
            [service.checkpoint() if _supports(service, "checkpoint") else b"" for service in self.reading_services]
        )

    def restore(self, datapipe: DataPipe, serialized_state: bytes) -> DataPipe:
        states = load_data(serialized_state)
        if len(states) != len(self.reading_services):
            raise ValueError(
                f"The state is of {len(states)} reading services, but there are {len(self.reading_services)}."
            )
        for service, state in zip(self.reading_services, states, strict=True):
            datapipe = (
                service.restore(datapipe, state) if _supports(service, "restore") else service.initialize(datapipe)
            )
        return datapipe

    def _pause(self, pause_fn: GraphFn | None = None) -> GraphFn | None:
        return self._pass_on("_pause", pause_fn)

    def _resume(self, resume_fn: GraphFn | None = None) -> GraphFn | None:
        return self._pass_on("_resume", resume_fn)

    def _limit(self, num_batches: int | None, limit_fn: Callable[..., Any] | None = None) -> Callable[..., Any] | None:
        return self._pass_on("_limit", limit_fn, num_batches)

    def _pass_on(self, hook: str, fn: Any, *arguments: Any) -> Any:
        for service in self.reading_services:
            if hasattr(service, hook):
                fn = getattr(service, hook)(*arguments, fn)
        return fn


def _supports(service: Any, method: str) -> bool:
    if not hasattr(service, method) and not is_built_in(service):
        warnings.warn(f"{type(service).__name__} doesn't support `{method}`, so a state leaves it out.", stacklevel=3)
    return hasattr(service, method)
