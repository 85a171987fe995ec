"""Exceptions of the loader."""

__all__ = ["PauseIteration"]


class PauseIteration(StopIteration):
    """Raised by a reading service's iterator to stop the consumer's loop without ending the epoch."""
