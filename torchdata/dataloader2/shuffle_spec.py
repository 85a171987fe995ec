"""A marker class that clients subclass."""

import abc

__all__ = ["ShuffleSpec"]


class ShuffleSpec(abc.ABC):  # noqa: B024
    """A base for a reading service's own description of how to shuffle. The loader does not read it."""
