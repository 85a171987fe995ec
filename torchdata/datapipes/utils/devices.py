"""Carries the current accelerator into a new thread, which would otherwise start on device 0."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchdata.datapipes._torch import plugin_backend_name


def _backends() -> Iterator[Any]:
    """torch's modules for the accelerators that have a current device, such as `torch.cuda`."""
    for name in "cuda", "xpu", "mtia", "hpu", plugin_backend_name():
        if hasattr(backend := getattr(torch, name, None), "set_device"):
            yield backend


def available_backend() -> Any:
    """The module for this machine's accelerator, or None. It does not initialise the accelerator."""
    # Counting comes first: `torch.cuda.is_available` starts the driver, after which a fork cannot use CUDA.
    return next((each for each in _backends() if each.device_count() > 0 or each.is_available()), None)


def device_follower(initialise: bool = False) -> Callable[[], None]:
    """A function that puts the thread that calls it on the device that is current here and now.

    Asking for the current device initialises an accelerator, so one that torch has not used is left alone, unless
    `initialise` is set.
    """
    wanted = available_backend() if initialise else None
    devices = [
        (backend, backend.current_device())
        for backend in _backends()
        if backend is wanted or (hasattr(backend, "is_initialized") and backend.is_initialized())
    ]

    def follow() -> None:
        for backend, index in devices:
            backend.set_device(index)

    return follow
