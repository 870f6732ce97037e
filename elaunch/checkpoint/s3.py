"""Does for S3 what obstore cannot: it finds credentials as AWS's own tools do, and aborts abandoned uploads."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from elaunch.checkpoint.backend import say

# A file of credentials may be rewritten while the job runs, so it is read again this often.
REREAD_S = 10.0

_CLIENT_MARGIN = timedelta(minutes=5)  # obstore asks again this long before credentials expire
_CONFIG = Config(connect_timeout=5, read_timeout=10, retries={"total_max_attempts": 2})
_ABORT_REMEDIES = {
    "AccessDenied": "Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload, or set a lifecycle rule",
    "NotImplemented": "Set a lifecycle rule",
}


class Account:
    """Reaches one bucket with the variables, profile or role that this process has. It raises only `OSError`."""

    def __init__(self, bucket: str) -> None:
        self._bucket, self._lock = bucket, threading.Lock()
        self._session = botocore.session.Session()
        self._clients: dict[object, Any] = {}  # the last one, by its credentials
        self._first_refusal = threading.Lock()  # never released

    def settings(self) -> dict[str, Any]:
        """Return the options of obstore's client."""
        with _as_os_errors():
            client = self._client()
            region, endpoint = client.meta.region_name, client.meta.endpoint_url.strip()
            if not endpoint.endswith(".amazonaws.com") or ".vpce." in endpoint:
                return {"credential_provider": self._credentials, "region": region, "endpoint": endpoint}
            # botocore follows AWS's redirect to the bucket's own region, which obstore does not.
            with contextlib.suppress(ClientError):
                region = client.head_bucket(Bucket=self._bucket).get("BucketRegion", region)
            return {"credential_provider": self._credentials, "region": region}

    def confirm_empty(self, prefix: str) -> None:
        """Raise unless S3 says that nothing is there. obstore takes any page of XML for a listing without keys."""
        with _as_os_errors():
            client = self._client()
            found = client.list_objects_v2(Bucket=self._bucket, Prefix=prefix, Delimiter="/", MaxKeys=2)
        keys = [each["Key"] for each in found.get("Contents", ()) if each["Key"] != prefix]
        if "Name" not in found or keys or found.get("CommonPrefixes"):
            raise OSError(errno.EIO, "the server's answer is no listing, or has just changed")

    def abort_uploads(self, key: str) -> None:
        """Abort the key's unfinished uploads. If that is refused, say so once, since saving works without it."""
        with _as_os_errors():
            client = self._client()
            try:
                uploads = client.list_multipart_uploads(Bucket=self._bucket, Prefix=key).get("Uploads", ())
                for upload in (each["UploadId"] for each in uploads if each["Key"] == key):
                    with contextlib.suppress(client.exceptions.NoSuchUpload):
                        client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload)
            except ClientError as error:
                if (code := error.response["Error"]["Code"]) not in _ABORT_REMEDIES:
                    raise
                if self._first_refusal.acquire(blocking=False):
                    say(
                        f"cannot abort unfinished uploads in s3://{self._bucket} ({code}), so the parts that a killed "
                        f"node leaves stay and are billed. {_ABORT_REMEDIES[code]} for incomplete uploads."
                    )

    def _client(self) -> Any:
        found = self._credentials()
        keys = found["access_key_id"], found["secret_access_key"], found["token"]
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3", os.environ.get("AWS_ENDPOINT_URL", "")).strip()
        with self._lock:  # a session is not safe on several threads
            if keys not in self._clients:
                client = self._session.create_client(
                    "s3",
                    os.environ.get("AWS_REGION", "").strip() or None,
                    endpoint_url=endpoint or None,
                    aws_access_key_id=keys[0],
                    aws_secret_access_key=keys[1],
                    aws_session_token=keys[2],
                    config=_CONFIG,
                )
                self._clients = {keys: client}
            return self._clients[keys]

    def _credentials(self) -> dict[str, Any]:
        with self._lock, _as_os_errors():
            if not isinstance(self._session.get_credentials(), RefreshableCredentials):
                self._session = botocore.session.Session()
            if not (credentials := self._session.get_credentials()):
                raise OSError(errno.EACCES, "no AWS credentials were found")
            keys = credentials.get_frozen_credentials()
        # A secret that Kubernetes has put into a variable often ends with a line break.
        return {
            "access_key_id": keys.access_key.strip(),
            "secret_access_key": keys.secret_key.strip(),
            "token": keys.token.strip() if keys.token else None,
            "expires_at": datetime.now(UTC) + _CLIENT_MARGIN + timedelta(seconds=REREAD_S),
        }


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Keep only an error's name, since its text can quote credentials."""
    try:
        yield
    except ClientError as error:
        raise OSError(errno.EIO, error.response["Error"]["Code"]) from None
    except (BotoCoreError, ResponseParserError, ValueError, RuntimeError) as error:
        raise OSError(errno.EIO, f"AWS's client says {type(error).__name__}") from None
