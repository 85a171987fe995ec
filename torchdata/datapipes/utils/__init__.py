"""Helpers for streams, samples and graphs."""

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import publish

__all__ = ["StreamWrapper"]

publish(globals())
