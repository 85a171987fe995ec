"""Lists and reads objects on Amazon S3, with boto3."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import IO, Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import T_co
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._optional import require
from torchdata.datapipes.iter.storage.clients import ClientStage, split_object_url
from torchdata.datapipes.iter.storage.download import Download, Reply, failure_reason, progress
from torchdata.datapipes.iter.storage.listing import Masks, matches
from torchdata.datapipes.utils.lengths import SameLength, declared_length

_DEFAULT_BUFFER_BYTES = 128 << 20
# Below this, parallel parts cost more in requests than they save.
_MULTI_PART_BYTES = 32 << 20
_ERROR_TYPES = {403: PermissionError, 404: FileNotFoundError}


class _S3Errors(Redaction):
    """boto3's errors name no object, and S3's replies quote access keys."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url

    def replacement(self, error: Exception) -> Exception | None:
        if not type(error).__module__.startswith(("botocore", "boto3", "s3transfer")):
            return super().replacement(error)
        reply = getattr(error, "response", None)
        if isinstance(reply, dict):
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            kind, reason = _ERROR_TYPES.get(status, OSError), reply.get("Error", {}).get("Code")
        else:
            kind, reason = OSError, failure_reason(error)
        return kind(f"Cannot read {self._url}: {reason}. Check the URL, and the AWS credentials, region and endpoint.")


class _S3Stage(ClientStage[T_co]):
    def __init__(self, source_datapipe: IterDataPipe, request_timeout_ms: float, region: str) -> None:
        self._module("boto3")
        self.source_datapipe = source_datapipe
        self.request_timeout_ms = request_timeout_ms
        self.region = region

    def _module(self, name: str) -> Any:
        return require(name, extra="s3", needed_by=type(self).__name__)

    def _connect(self) -> Any:
        seconds = self.request_timeout_ms / 1000
        timeouts = {"connect_timeout": seconds, "read_timeout": seconds} if seconds > 0 else {}
        # A session of our own, because the default one is shared by threads and inherited by forks.
        session = self._module("boto3").Session(region_name=self.region or None)
        config = self._module("botocore.config").Config(**timeouts)
        return session.client("s3", endpoint_url=os.environ.get("S3_ENDPOINT_URL") or None, config=config)


@functional_datapipe("list_files_by_s3")
class S3FileLister(_S3Stage[str]):
    """Yield the URL of every object whose own starts with an input, such as "s3://bucket/folder/", in key order.

    >>> shards = IterableWrapper(["s3://bucket/train/"]).list_files_by_s3(masks="*.tar", length=8)
    >>> len(shards)
    8

    `masks` are glob patterns for the URL or the file name. Folder markers are left out. `length` is only what `len`
    answers. Credentials, region and endpoint come from boto3's usual sources.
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

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for root in items:
            _, bucket, prefix = split_object_url(root, ("s3",), self, needs_key=False)
            with _S3Errors(root):
                for page in self._client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
                    urls = (f"s3://{bucket}/{entry['Key']}" for entry in page.get("Contents", ()))
                    yield from (url for url in urls if not url.endswith("/") and matches(url, self.masks))

    def __len__(self) -> int:
        return declared_length(self, self.length)


@functional_datapipe("load_files_by_s3")
class S3FileLoader(_S3Stage[tuple[str, StreamWrapper]], SameLength[tuple[str, StreamWrapper]]):
    """Download each "s3://bucket/key" and yield `(url, stream)`. The stream can seek.

    >>> list(IterableWrapper(["bucket/key"]).load_files_by_s3())
    Traceback (most recent call last):
    ValueError: S3FileLoader needs URLs of the form s3://BUCKET/KEY, but got 'bucket/key'...

    An object of up to `buffer_size` bytes (128 MB) is held in memory, a larger one in a temporary file. Large objects
    come in parallel parts unless `multi_part_download` is False.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        request_timeout_ms: float = -1,
        region: str = "",
        buffer_size: int | None = None,
        multi_part_download: bool | None = None,
    ) -> None:
        super().__init__(source_datapipe, request_timeout_ms, region)
        self.buffer_size = buffer_size
        self.multi_part_download = multi_part_download

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for url in items:
            _, bucket, key = split_object_url(url, ("s3",), self, needs_key=True)
            with _S3Errors(url):
                stream = self._fetch(url, bucket, key)
            yield url, stream

    def _fetch(self, url: str, bucket: str, key: str) -> StreamWrapper:
        client = self._client()

        def get(offset: int) -> Reply:
            reply = client.get_object(Bucket=bucket, Key=key, **({"Range": f"bytes={offset}-"} if offset else {}))
            return Reply(reply["Body"], offset + reply["ContentLength"], reply.get("ETag"))

        first = get(0)
        size = first.size or 0
        with closing(first.body):
            small = size <= (self.buffer_size or _DEFAULT_BUFFER_BYTES)
            file: IO[bytes] = io.BytesIO() if small else tempfile.TemporaryFile()  # noqa: SIM115
            stream = StreamWrapper(file)
            if size < _MULTI_PART_BYTES or self.multi_part_download is False:
                file.writelines(Download(url, first, get))
            else:
                first.body.close()
                with progress(url, size) as advance:
                    client.download_fileobj(bucket, key, file, Callback=advance)
        file.seek(0)
        return stream
