"""Offers the four calls of `Storage` on S3, Google Cloud Storage and Azure, through obstore."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from obstore import exceptions, store

from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.storage import Chunks, EntryKind

if TYPE_CHECKING:
    from elaunch.checkpoint.s3 import Account

PART_BYTES = 8 * 2**20

_PARTS_AT_ONCE = 12
_MAX_PARTS = 9_000  # S3 takes 10,000
_OPTIONS: dict[str, Any] = {
    # Plain HTTP is used only where the user's own endpoint says so.
    "client_options": {"allow_http": True, "timeout": timedelta(seconds=120)},
    # This rides out throttling in the middle of a long upload. Longer trouble is left to the rules.
    "retry_config": {"max_retries": 6, "backoff": {"max_backoff": timedelta(seconds=2)}},
}
_CAUSES = {
    "refused": "the connection was refused",
    "dns error|lookup address": "the endpoint's name is not known",
    "certificate": "the endpoint's certificate is not trusted",
    "timed out|timeout": "it timed out",
    "token request|credential": "no credentials were found, or they were not accepted",
    "account must be": "AZURE_STORAGE_ACCOUNT_NAME is not set",
}

_users: set[int] = set()  # the process that has started obstore's threads


class Bucket:
    """Stores under a URL. A put shows all at once or not at all, and empty folders and modes are not kept."""

    concurrency = 8
    has_exclusive_put = False  # some look-alikes of S3 ignore the condition without an error

    def __init__(self, url: str) -> None:
        self._url, self._prefix = url, "".join(f"{part}/" for part in url.split("/")[3:])
        if _users - {
            os.getpid()
        }:  # obstore's threads do not survive a fork, and a call here could crash the parent
            raise CheckpointError(
                f"a forked process cannot use {url}, since its parent has. Do this in the parent, read the files "
                "through a saved.path that the parent has fetched, or start the process with spawn."
            )

    def put(
        self, key: str, chunks: Chunks, *, size: int = 0, exclusive: bool = False, executable: bool = False
    ) -> None:
        raised: list[BaseException] = []

        def noting_errors() -> Iterator[bytes | memoryview]:
            try:
                yield from chunks
            except BaseException as error:  # obstore would wrap it in one of its own
                raised.append(error)
                raise

        if key.endswith("/"):
            return
        if size <= PART_BYTES:
            data = b"".join(chunks)
            with self._client(key) as client:
                client.put(self._prefix + key, data, use_multipart=False)
            return
        try:
            with self._client(key) as client:
                part_bytes = max(PART_BYTES, size // _MAX_PARTS)
                client.put(
                    self._prefix + key, noting_errors(), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE
                )
        except OSError as error:
            raise (raised or [error])[0] from None
        with contextlib.suppress(OSError):  # deleting the key tries it again
            self._abort_uploads(key)

    def get(self, key: str, offset: int, size: int) -> bytes | memoryview:
        path = self._prefix + key
        with self._client(key) as client:
            try:
                return memoryview(client.get_range(path, start=offset, length=size or 1))[:size]
            except exceptions.GenericError as error:
                # A range past the end is an error, which only the object's size tells from any other.
                if "range" not in str(error).lower() or offset < client.head(path)["size"]:
                    raise
                return b""

    def list(self, prefix: str) -> dict[str, EntryKind]:
        path = f"{self._prefix}{prefix}".rstrip("/")
        try:
            with self._client(prefix) as client:
                found = client.list_with_delimiter(path or None)
        except FileNotFoundError:
            raise OSError(errno.EIO, "there is no such bucket") from None
        # A console's "create folder" leaves an object with the folder's own name.
        files = [each["path"] for each in found["objects"] if each["path"] != path]
        entries: dict[str, EntryKind] = dict.fromkeys(map(os.path.basename, files), "file")
        entries |= dict.fromkeys(map(os.path.basename, found["common_prefixes"]), "folder")
        if not entries and not prefix.startswith(".") and (account := _connect(self._url)[1]):
            account.confirm_empty(f"{path}/" if path else "")
        return entries

    def delete(self, key: str, *, size: int = 0) -> None:
        if size > PART_BYTES:
            self._abort_uploads(key)
        if not key.endswith("/"):
            with contextlib.suppress(FileNotFoundError), self._client(key) as client:
                client.delete(self._prefix + key)

    def _abort_uploads(self, key: str) -> None:
        """Drop the parts that a killed writer has left, which S3 keeps and bills for."""
        if account := _connect(self._url)[1]:
            account.abort_uploads(self._prefix + key)

    @contextlib.contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        """Yield the client, and turn its errors into `OSError`."""
        try:
            yield _connect(self._url)[0]
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise _as_os_error(error, key) from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # It is no `Exception`, and cannot be imported.
                raise
            raise OSError(
                errno.EINVAL, "the endpoint or the credentials have a character that HTTP forbids"
            ) from None


@functools.cache
def _connect(url: str) -> "tuple[Any, Account | None]":
    _users.add(os.getpid())
    scheme, _, bucket, *_ = url.split("/")
    if scheme == "s3:":
        from elaunch.checkpoint.s3 import Account

        account = Account(bucket)
        return store.S3Store(bucket, **account.settings(), **_OPTIONS), account
    return (store.GCSStore if scheme == "gs:" else store.AzureStore)(bucket, **_OPTIONS), None


def _as_os_error(error: Exception, key: str) -> OSError:
    """Name the cause in our own words, since the client's text can quote a key, a token or a signed URL."""
    if isinstance(error, OSError) and error.errno:
        return error
    text = str(error)
    code, status = (
        re.search(r"<Code>([A-Za-z]{1,60})</Code>", text),
        re.search(r"status\W.{0,8}?(\d{3})\b", text),
    )
    if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in text:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), key)
    known = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, text, re.IGNORECASE))
    cause = code[1] if code else f"HTTP status {status[1]}" if status else next(known, "the request failed")
    is_full = bool(code and re.search("StorageFull|QuotaExceeded", code[1]))
    return OSError(errno.ENOSPC if is_full else errno.EIO, cause)
