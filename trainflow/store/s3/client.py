"""Requests to one bucket: the boto3 client, what its errors mean, and how many requests may run at once."""

import functools
import http.client
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import botocore.loaders
import botocore.session
import urllib3.exceptions
from botocore import exceptions as boto_errors
from botocore.config import Config
from botocore.parsers import ResponseParserError

from trainflow.errors import TrainflowError
from trainflow.store.backend import Credentials
from trainflow.store.errors import Hiccup, NotFound, Overtaken, Refused, StoreError, patiently
from trainflow.store.workers import THREADS

MAX_REQUESTS = 2 * THREADS

_MISMATCH = {"BadDigest", "InvalidDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_THROTTLED = {"SlowDown", "SlowDownRead", "SlowDownWrite", "Throttling", "ThrottlingException", "TooManyRequests"}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "RequestExpired"}
_PASSING = {"IncompleteBody", "RequestTimeout", "InternalError", "OperationAborted", "ConditionalRequestConflict"}
_OVERTAKEN = {"PreconditionFailed", "NoSuchUpload", "InvalidPart"}
_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or correct the URL or the endpoint.",
    "AccessDenied": "These credentials need to list, read, write and delete under this prefix.",
    "403": "Check the credentials, and that they may list and read under this prefix.",
    "InvalidAccessKeyId": "Check the credentials, and that they belong to this endpoint.",
    "SignatureDoesNotMatch": "Check the secret key.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}
_DROPPED = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    boto_errors.FlexibleChecksumError,
    boto_errors.CredentialRetrievalError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    OSError,
    AttributeError,  # botocore's redirect handler meets a None when a reply breaks off.
)
_CONFIG = Config(
    # We send checksums that we have computed, which also suits the stores that refuse botocore's trailers.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=MAX_REQUESTS,
    parameter_validation=False,
    tcp_keepalive=True,
    connect_timeout=10,
    read_timeout=120,
)


class Mismatch(Hiccup):
    """The server found that the bytes do not have the checksum that came with them."""


class Client:
    def __init__(self, bucket: str, credentials: Credentials | None) -> None:
        self.bucket = bucket
        self._credentials = credentials
        self._boto: Any = None
        self._connecting = threading.Lock()
        self._gate = _Gate()
        self._drops = 0

    @property
    def boto(self) -> Any:
        with self._connecting:
            if self._boto is None:
                self._boto = _connect(dict(self._credentials() if self._credentials else {}))
            return self._boto

    def request(self, operation: str, **arguments: Any) -> Any:
        return patiently(lambda: self.once(operation, **arguments))

    def once(self, operation: str, **arguments: Any) -> Any:
        with self.turn(arguments.get("Key") or arguments.get("Prefix", "")) as boto:
            return getattr(boto, operation)(Bucket=self.bucket, **arguments)

    @contextmanager
    def turn(self, key: str) -> Iterator[Any]:
        """Lend the boto3 client for one request, and turn its errors into ours."""
        place = f"s3://{self.bucket}/{key}"
        try:
            with self._gate:
                yield self.boto
        except TrainflowError:
            raise
        except boto_errors.ClientError as error:
            raise self._meaning(error.response, place) from error
        except _DROPPED as error:
            if isinstance(ours := getattr(error, "kwargs", {}).get("error"), TrainflowError):
                raise ours from None  # From the local file that was being sent.
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StoreError(f"{place}: {error}. Name the endpoint's certificate in AWS_CA_BUNDLE.") from error
            # A server that refuses an expired key hangs up in the middle of a large body, and so gives no reason.
            self._drops += 1
            if self._drops % 3 == 0:
                self._boto = None
            raise Hiccup(f"{place}: {error}") from error
        except boto_errors.NoCredentialsError:
            raise StoreError(f"{place}: no credentials. Set up the AWS environment, or name a block.") from None
        except boto_errors.BotoCoreError as error:
            raise StoreError(f"{place}: {error}") from error
        self._drops = 0

    def _meaning(self, response: Any, place: str) -> TrainflowError:
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = response.get("Error", {}).get("Code") or str(status)
        text = f"{place}: {code}: {response.get('Error', {}).get('Message') or 'no reason given'}".rstrip(".") + "."
        if code in _MISMATCH:
            return Mismatch(text)
        if code in _THROTTLED or status in {429, 503}:
            self._gate.narrow()
            return Hiccup(text)
        if code in _EXPIRED or code == "400":  # The reply to a HEAD has no body to say which 400 it is.
            self._boto = None
            return Hiccup(text)
        if code in _PASSING or status == 408 or (status >= 500 and status != 501):
            return Hiccup(text)
        if code in _OVERTAKEN:
            return Overtaken(f"{place} was written by another process meanwhile ({code}).")
        if code in {"NoSuchKey", "404"}:
            return NotFound(f"{place} does not exist.")
        return Refused(f"{text} {_REMEDIES.get(code, '')}".rstrip(), code)


class _Gate:
    """Halves the number of requests in flight when the server asks us to slow down, and lets it creep back."""

    def __init__(self) -> None:
        self._limit, self._inside = float(MAX_REQUESTS), 0
        self._changed = threading.Condition()

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._inside < int(self._limit))
            self._inside += 1

    def __exit__(self, failure: object, *_: object) -> None:
        with self._changed:
            self._inside -= 1
            if failure is None:
                self._limit = min(self._limit + 1 / self._limit, MAX_REQUESTS)
            self._changed.notify_all()

    def narrow(self) -> None:
        with self._changed:
            self._limit = max(self._limit / 2, 1)


@functools.cache
def _loader() -> Any:
    return botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


def _connect(options: dict[str, Any]) -> Any:
    # A new session finds credentials afresh. It shares the parsed service models, which are most of its cost.
    session = botocore.session.get_session()
    session.register_component("data_loader", _loader())
    given = options.pop("config", None) or {}
    theirs: Any = given if isinstance(given, Config) else Config(**given)  # A job reads its options from JSON.
    # The checksum is in a signed header, so signing the body too would only hash it a second time.
    s3: Any = {**(theirs.s3 or {}), "payload_signing_enabled": False}
    try:
        client = session.create_client("s3", config=theirs.merge(_CONFIG).merge(Config(s3=s3)), **options)
    except ValueError as error:
        raise StoreError(f"{error}. Write the endpoint as https://host:port.") from None
    client.meta.events.register_last("before-call.s3", _skip_handshake)
    return client


def _skip_handshake(params: dict[str, Any], **_: object) -> None:
    params["headers"].pop("Expect", None)
