"""Lists and reads objects on an AIStore cluster, with its SDK."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import T_co
from torchdata.datapipes._io.http_client import HttpFile
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.remote_sources import RemoteSource
from torchdata.datapipes._io.retries import Target
from torchdata.datapipes._optional import require
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.storage.clients import ClientStage, split_object_url
from torchdata.datapipes.utils.lengths import SameLength, declared_length

_PROVIDERS = ("ais", "aws", "s3", "gcp", "gs", "azure", "oci")


class _AISStage(ClientStage[T_co]):
    _unlisted = ("client",)

    def __init__(self, source_datapipe: IterDataPipe, url: str, length: int = -1) -> None:
        self._sdk()
        self.source_datapipe = source_datapipe
        self._url = url
        self.length = length

    @property
    def client(self) -> Any:
        """The SDK's client, one for each process."""
        return self._client()

    def _sdk(self) -> Any:
        return require("aistore.sdk", extra="ais", needed_by=type(self).__name__)

    def _target(self, url: str) -> Target:
        return Target(url, {"endpoint": self._url}, host=self._url)

    def _connect(self) -> Any:
        return self._sdk().Client(self._url)


@functional_datapipe("list_files_by_ais")
class AISFileLister(_AISStage[str], sized=False):
    """Yield the URL of every object whose own starts with an input, such as "ais://bucket/folder/", sorted.

    >>> shards = IterableWrapper(["ais://bucket/train/"]).list_files_by_ais("http://127.0.0.1:8080", length=8)
    >>> len(shards)
    8

    `url` is the cluster's endpoint. The scheme of an input names the bucket's provider: "ais", "aws", "gcp", "azure" or
    "oci". `length` is only what `len` answers.
    """

    def declare_traits(self) -> Traits:
        return Traits(lists=True, total=None if self.length == -1 else self.length, settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for root in items:
            provider, name, prefix = split_object_url(root, _PROVIDERS, self, needs_key=False)
            position: dict[str, str] = {}
            keys: list[str] = []
            # The SDK's own iterator fails on an empty page that is not the last.
            while position.get("continuation_token") != "":
                with Redaction(self._url):
                    bucket = self.client.bucket(name, provider)
                    page = self._target(root).call(bucket.list_objects, prefix=prefix, **position)
                position = {"uuid": page.uuid, "continuation_token": page.continuation_token}
                keys += (entry.name for entry in page.entries if not entry.name.endswith("/"))
            yield from (f"{provider}://{name}/{key}" for key in sorted(keys))

    def __len__(self) -> int:
        return declared_length(self, self.length)


@functional_datapipe("load_files_by_ais")
class AISFileLoader(_AISStage[tuple[str, StreamWrapper]], SameLength[tuple[str, StreamWrapper]]):
    """Yield `(url, stream)` for each "ais://bucket/object", from the cluster whose endpoint is `url`.

    >>> list(IterableWrapper(["ais://bucket"]).load_files_by_ais("http://127.0.0.1:8080"))
    Traceback (most recent call last):
    ValueError: AISFileLoader needs URLs of the form ais://BUCKET/KEY, but got 'ais://bucket'...

    The stream cannot seek. A dropped download is resumed.
    """

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, opens=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for url in items:
            provider, bucket, key = split_object_url(url, _PROVIDERS, self, needs_key=True)
            with Redaction(self._url):
                file = _AISFile(self._target(url), self.client.bucket(bucket, provider).object(key))
            yield url, StreamWrapper(RemoteSource.open(file, None).stream())


class _AISFile(HttpFile):
    """An object whose requests the SDK makes."""

    def __init__(self, target: Target, ais_object: Any) -> None:
        super().__init__(target.name, {})
        self.target, self._object = target, ais_object

    def body(self, headers: dict[str, str]) -> Any:
        return self._object.get_reader(byte_range=headers.get("Range")).raw()
