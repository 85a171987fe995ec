"""Objects on S3 through boto3: where the client's settings come from, and reading, listing and writing."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torchdata.datapipes._io.http_client import CONNECT_TIMEOUT_SECONDS, KEPT_CONNECTIONS, HttpFile
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.retries import Target, failure_reason, file_error, retry_seconds

# The names that s3fs gives its options, so that one `storage_options` serves both libraries.
OPTIONS = frozenset({"anon", "key", "secret", "token", "profile", "endpoint_url", "client_kwargs", "config_kwargs"})


class S3Client:
    """Any thread may use it, and each process makes its own connections. `options` are among `OPTIONS`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.boto = PerProcess(partial(_connect, options))

    def urls(self, url: str, *, recursive: bool = True) -> list[str]:
        """The sorted URLs that start with `url`, without folder markers."""
        bucket, prefix = _bucket_and_key(url)
        # Directory buckets and their access points list only whole folders, and in no order.
        listed = prefix[: prefix.rfind("/") + 1] if bucket.endswith(("--x-s3", "--xa-s3")) else prefix
        arguments = {"Bucket": bucket, "Prefix": listed, **({} if recursive else {"Delimiter": "/"})}
        target, paginator = _S3Target(self, url, "list"), self.boto().get_paginator("list_objects_v2")
        pages = target.call(lambda: list(paginator.paginate(**arguments)))
        if pages[-1].get("IsTruncated"):
            raise OSError(f"Cannot list {url}: the server cut the listing short and gave no way to go on.")
        keys = (entry["Key"] for page in pages for entry in page.get("Contents", ()))
        return sorted(f"s3://{bucket}/{key}" for key in keys if key.startswith(prefix) and key[-1] != "/")

    def upload(self, url: str, path: str) -> None:
        _S3Target(self, url, "write").call(self.boto().upload_file, path, *_bucket_and_key(url))


class S3File(HttpFile):
    """An object whose requests boto3 makes. Its bytes come as they are stored, whatever its Content-Encoding."""

    def __init__(self, client: S3Client, url: str) -> None:
        super().__init__(url, {})
        self._client, self._place, self.target = client, _bucket_and_key(url), _S3Target(client, url, "read")

    def body(self, headers: dict[str, str]) -> Any:
        reply = self._client.boto().get_object(Bucket=self._place[0], Key=self._place[1], **headers)
        body, body.headers = reply["Body"], {"ETag": reply.get("ETag"), "Content-Range": reply.get("ContentRange", "")}
        body.status, body.length_remaining = reply["ResponseMetadata"]["HTTPStatusCode"], reply.get("ContentLength")
        return body


def _bucket_and_key(url: str) -> tuple[str, str]:
    if (match := re.fullmatch(r"(?s)s3://([\w.-]+)(?:/(.*))?", url)) is None:
        raise ValueError(f"An S3 URL has the form s3://BUCKET/KEY, but got {shown(url)!r}.")
    return match[1], match[2] or ""


def _settings_of_0_9() -> dict[str, Any]:
    """Arguments for the client from the environment variables that torchdata 0.9.0 read, and boto3 does not."""
    switches = {"use_ssl": "S3_USE_HTTPS", "verify": "S3_VERIFY_SSL"}
    settings: dict[str, Any] = {
        name: False for name, variable in switches.items() if os.getenv(variable, "").strip().lower() in ("0", "false")
    }
    if endpoint := os.getenv("S3_ENDPOINT_URL"):
        scheme = "" if "://" in endpoint else "http://" if "use_ssl" in settings else "https://"
        settings["endpoint_url"] = scheme + endpoint
    return {**settings, "region_name": os.getenv("AWS_REGION") or None}


def _connect(options: Mapping[str, Any]) -> Any:
    import boto3
    import botocore.config

    names = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
    given = {names.get(name, name): options[name] for name in (*names, "endpoint_url") if options.get(name)}
    arguments = {**_settings_of_0_9(), **given, **(options.get("client_kwargs") or {})}
    # A session of our own, because the default one is shared by threads and inherited by forks.
    session = boto3.Session(profile_name=options.get("profile"))
    config: dict[str, Any] = {"connect_timeout": CONNECT_TIMEOUT_SECONDS, "max_pool_connections": KEPT_CONNECTIONS}
    # boto3 repeats a request, or one part of an upload, a few times. Ours go on from there, through a longer outage.
    if not retry_seconds():
        config["retries"] = {"total_max_attempts": 1}
    if "response_checksum_validation" in botocore.config.Config.OPTION_DEFAULTS:
        # Some stores send the whole object's checksum with each range.
        config["response_checksum_validation"] = "when_required"
    if options.get("anon") or ("aws_access_key_id" not in arguments and session.get_credentials() is None):
        config["signature_version"] = botocore.UNSIGNED
    config.update(options.get("config_kwargs") or {})
    return session.client("s3", config=botocore.config.Config(**config), **arguments)


class _S3Target(Target):
    """boto3's errors name no object, and S3's replies quote access keys."""

    def __init__(self, client: S3Client, url: str, verb: str) -> None:
        # A "?" in a key is no query, so the URL is shown as it is.
        super().__init__("", client.options)
        self.name, self._failure, self._is_anonymous = url, f"Cannot {verb} {url}", False
        with self:
            meta = client.boto().meta
        self.host, self._is_anonymous = meta.endpoint_url, not isinstance(meta.config.signature_version, str)

    def replacement(self, error: Exception) -> Exception | None:
        if not type(error).__module__.startswith(("botocore", "boto3", "s3transfer")):
            return super().replacement(error)
        kind = file_error(error) or OSError
        reply = getattr(error, "response", None)
        reason = reply.get("Error", {}).get("Code") if isinstance(reply, dict) else failure_reason(error)
        if kind is PermissionError and self._is_anonymous:
            return kind(f"{self._failure}: {reason}. The request was anonymous: set AWS credentials or AWS_PROFILE.")
        return kind(f"{self._failure}: {reason}. Check the URL, and the AWS credentials, region and endpoint.")
