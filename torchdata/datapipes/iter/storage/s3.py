"""Lists and reads objects on Amazon S3, with boto3."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import T_co
from torchdata.datapipes._io.remote_sources import FIRST_BYTES, RemoteSource
from torchdata.datapipes._io.s3_client import S3Client, S3File
from torchdata.datapipes._optional import require
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.storage.clients import ClientStage, split_object_url
from torchdata.datapipes.iter.storage.listing import Masks, matches
from torchdata.datapipes.iter.storage.opening import DEFAULT_MOST_FAILURES, SkippingOpener
from torchdata.datapipes.utils.lengths import declared_length

_DEFAULT_BUFFER_BYTES = 128 << 20


class _S3Stage(ClientStage[T_co]):
    def __init__(self, source_datapipe: IterDataPipe, request_timeout_ms: float, region: str) -> None:
        require("boto3", extra="s3", needed_by=type(self).__name__)
        self.source_datapipe = source_datapipe
        self.request_timeout_ms = request_timeout_ms
        self.region = region

    def _connect(self) -> S3Client:
        require("boto3", extra="s3", needed_by=type(self).__name__)
        seconds = self.request_timeout_ms / 1000
        timeouts = {"connect_timeout": seconds, "read_timeout": seconds} if seconds > 0 else {}
        region = {"region_name": self.region} if self.region else {}
        return S3Client({"client_kwargs": region, "config_kwargs": timeouts})


@functional_datapipe("list_files_by_s3")
class S3FileLister(_S3Stage[str], sized=False):
    """Yield the URL of every object whose own starts with an input, such as "s3://bucket/folder/", in key order.

    >>> shards = IterableWrapper(["s3://bucket/train/"]).list_files_by_s3(masks="*.tar", length=8)
    >>> len(shards)
    8

    `masks` are glob patterns for the URL or the file name. Folder markers are left out. `length` is only what `len`
    answers. Credentials, region and endpoint come from boto3's usual sources; with no credentials, requests are
    anonymous.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        length: int = -1,
        request_timeout_ms: float = -1,
        region: str = "",
        masks: Masks = "",
    ) -> None:
        super().__init__(source_datapipe, request_timeout_ms, region)
        self.length = length
        self.masks = masks

    def declare_traits(self) -> Traits:
        return Traits(lists=True, total=None if self.length == -1 else self.length, settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for root in items:
            split_object_url(root, ("s3",), self, needs_key=False)
            yield from (url for url in self._client().urls(root) if matches(url, self.masks))

    def __len__(self) -> int:
        return declared_length(self, self.length)


@functional_datapipe("load_files_by_s3")
class S3FileLoader(_S3Stage[tuple[str, StreamWrapper]], SkippingOpener):
    """Yield `(url, stream)` for each "s3://bucket/key". The stream can seek.

    >>> list(IterableWrapper(["bucket/key"]).load_files_by_s3())
    Traceback (most recent call last):
    ValueError: S3FileLoader needs URLs of the form s3://BUCKET/KEY, but got 'bucket/key'...

    A large object is streamed, and fetched ahead in parallel ranges unless `multi_part_download` is False. The first
    read out of order downloads all of it: into memory up to `buffer_size` bytes (128 MB), otherwise into a temporary
    file. With `skip_on_error`, an object that cannot be opened is a warning, until `max_consecutive_failures` in a row.
    """

    _run_state = (*_S3Stage._run_state, *SkippingOpener._run_state)

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        request_timeout_ms: float = -1,
        region: str = "",
        buffer_size: int | None = None,
        multi_part_download: bool | None = None,
        *,
        skip_on_error: bool = False,
        max_consecutive_failures: int = DEFAULT_MOST_FAILURES,
    ) -> None:
        super().__init__(source_datapipe, request_timeout_ms, region)
        self.buffer_size = buffer_size
        self.multi_part_download = multi_part_download
        self._set_skipping(skip_on_error, max_consecutive_failures)

    def _opener(self) -> Callable[[Any], tuple[Any, StreamWrapper]]:
        return self._open

    def _open(self, url: Any) -> tuple[Any, StreamWrapper]:
        split_object_url(url, ("s3",), self, needs_key=True)
        file = S3File(self._client(), url)
        source = RemoteSource.open(file, None if self.multi_part_download is False else FIRST_BYTES)
        limit = self.buffer_size or _DEFAULT_BUFFER_BYTES
        if source.size is not None and source.size <= FIRST_BYTES:
            with closing(source):
                return url, StreamWrapper(io.BytesIO(source.pread(source.size, 0)))
        return url, StreamWrapper(source.stream(can_seek=True, copy_limit=limit))
