"""Objects on S3 through boto3: where the client's settings come from, and reading, listing and writing."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO, Any, TypeVar

from torchdata.datapipes._io.download import FileChanged, RemoteFile, Reply
from torchdata.datapipes._io.http_client import content_range
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.remote_sources import RemoteSource, opened_source
from torchdata.datapipes._io.retries import Target, failure_reason, status_of

T = TypeVar("T")

# The names that s3fs gives its options, so that one `storage_options` serves both libraries.
OPTIONS = frozenset({"anon", "key", "secret", "token", "profile", "endpoint_url", "client_kwargs", "config_kwargs"})
_ERROR_TYPES = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
_CONNECT_TIMEOUT_SECONDS = 10
_KEPT_CONNECTIONS = 64


def _is_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("0", "false")


def _settings_of_0_9() -> dict[str, Any]:
    """Arguments for the client from the environment variables that torchdata 0.9.0 read, and boto3 does not."""
    settings: dict[str, Any] = {}
    if _is_off("S3_USE_HTTPS"):
        settings["use_ssl"] = False
    if _is_off("S3_VERIFY_SSL"):
        settings["verify"] = False
    if endpoint := os.environ.get("S3_ENDPOINT_URL"):
        scheme = "" if "://" in endpoint else "http://" if _is_off("S3_USE_HTTPS") else "https://"
        settings["endpoint_url"] = scheme + endpoint
    if region := os.environ.get("AWS_REGION"):
        settings["region_name"] = region
    return settings


class S3Client:
    """Any thread may use it, and each process makes its own connections. `options` are among `OPTIONS`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._client = PerProcess(partial(_connect, options))

    def open(self, url: str, bucket: str, key: str, first_bytes: int | None) -> RemoteSource:
        """The object. The first request asks for `first_bytes` of it, or for all."""
        get = partial(self._get, bucket, key)
        first = self._call(url, lambda: get(0, first_bytes))
        return opened_source(RemoteFile(self._target(url, has_answered=True), get, first.size, first.version), first)

    def keys(self, url: str, bucket: str, prefix: str, *, recursive: bool = True) -> list[str]:
        """The sorted keys that start with `prefix`, without folder markers."""
        # Directory buckets, and some other stores, list in no order.
        return sorted(key for key in self._listed(url, bucket, prefix, recursive) if not key.endswith("/"))

    def upload(self, url: str, bucket: str, key: str, open_data: Callable[[], IO[bytes]]) -> None:
        def attempt() -> None:
            with open_data() as data:
                self._client().upload_fileobj(data, bucket, key)

        self._call(url, attempt, "write")

    def _listed(self, url: str, bucket: str, prefix: str, recursive: bool) -> Iterator[str]:
        arguments = {"Bucket": bucket, "Prefix": prefix, **({} if recursive else {"Delimiter": "/"})}
        while True:
            page = self._call(url, lambda: self._client().list_objects_v2(**arguments))
            yield from (entry["Key"] for entry in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            if page.get("NextContinuationToken") in (None, "", arguments.get("ContinuationToken")):
                raise OSError(f"Cannot list {url}: the server cut the listing short and gave no way to go on.")
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _target(self, url: str, *, has_answered: bool = False) -> Target:
        target = Target(url, self._options, host=self._client().meta.endpoint_url, has_answered=has_answered)
        # A "?" in a key is no query.
        target.name = url
        return target

    def _call(self, url: str, request: Callable[[], T], verb: str = "read") -> T:
        errors = _S3Errors(url, verb, self._options)
        with errors:
            errors.anonymous = not isinstance(self._client().meta.config.signature_version, str)
            return self._target(url).call(request)

    def _get(self, bucket: str, key: str, start: int, stop: int | None) -> Reply:
        span = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        try:
            reply = self._client().get_object(Bucket=bucket, Key=key, **span)
        except Exception as error:
            if status_of(error) != 416 or not span:
                raise
            if start:
                raise FileChanged from None
            # An empty object has no range.
            return self._get(bucket, key, 0, None)
        if (found := content_range(reply.get("ContentRange", ""))) is not None:
            return Reply(reply["Body"], *found, reply.get("ETag"))
        if reply["ResponseMetadata"]["HTTPStatusCode"] == 206 and reply.get("ContentLength") != 0:
            reply["Body"].close()
            raise ConnectionError(0, "the server's Content-Range is not valid")
        return Reply(reply.get("Body") or io.BytesIO(), 0, None, reply.get("ContentLength"), reply.get("ETag"))


def _connect(options: Mapping[str, Any]) -> Any:
    import boto3
    import botocore.config

    names = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
    given = {names.get(name, name): options[name] for name in (*names, "endpoint_url") if options.get(name)}
    arguments = {**_settings_of_0_9(), **given, **(options.get("client_kwargs") or {})}
    # A session of our own, because the default one is shared by threads and inherited by forks.
    session = boto3.Session(profile_name=options.get("profile"))
    config: dict[str, Any] = {
        # Our retries take the place of boto3's.
        "retries": {"total_max_attempts": 1},
        "connect_timeout": _CONNECT_TIMEOUT_SECONDS,
        "max_pool_connections": _KEPT_CONNECTIONS,
    }
    if "response_checksum_validation" in botocore.config.Config.OPTION_DEFAULTS:
        # Some stores send the whole object's checksum with each range.
        config["response_checksum_validation"] = "when_required"
    if options.get("anon") or ("aws_access_key_id" not in arguments and session.get_credentials() is None):
        config["signature_version"] = botocore.UNSIGNED
    config.update(options.get("config_kwargs") or {})
    return session.client("s3", config=botocore.config.Config(**config), **arguments)


class _S3Errors(Redaction):
    """boto3's errors name no object, and S3's replies quote access keys."""

    anonymous = False

    def __init__(self, url: str, verb: str, options: Mapping[str, Any]) -> None:
        super().__init__("", options)
        self._failure = f"Cannot {verb} {url}"

    def replacement(self, error: Exception) -> Exception | None:
        if not type(error).__module__.startswith(("botocore", "boto3", "s3transfer")):
            return super().replacement(error)
        kind = _ERROR_TYPES.get(status_of(error) or 0, OSError)
        reply = getattr(error, "response", None)
        reason = reply.get("Error", {}).get("Code") if isinstance(reply, dict) else failure_reason(error)
        if kind is PermissionError and self.anonymous:
            return kind(f"{self._failure}: {reason}. The request was anonymous: set AWS credentials or AWS_PROFILE.")
        return kind(f"{self._failure}: {reason}. Check the URL, and the AWS credentials, region and endpoint.")
