"""Requests to one bucket, each with what its policy asks for, and each in its turn."""

import functools
import http.client
import io
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import botocore.loaders
import botocore.session
import urllib3.exceptions
from botocore import exceptions as boto_errors
from botocore.config import Config
from botocore.parsers import ResponseParserError

from trainflow.config.connection import MOST_REQUESTS
from trainflow.errors import TrainflowError
from trainflow.store.backend import Access
from trainflow.store.content import BUFFER_SIZE
from trainflow.store.errors import Hiccup, Refused, StoreError, patiently
from trainflow.store.link import link_to
from trainflow.store.s3.policy import Policy, header_names, headers_of, policy_of
from trainflow.store.s3.refusals import KeysExpired, Throttled, meaning
from trainflow.store.s3.small import SMALL, SmallObjects
from trainflow.store.workers import under_way

Chunks = Callable[[], Iterable[bytes | memoryview]]
"""Gives the same bytes each time that it is called."""

_KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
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
    # Its retries neither read a file again nor cover a reply's body, and 100 failures at once use up their quota.
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=MOST_REQUESTS,
    parameter_validation=False,
    tcp_keepalive=True,
    connect_timeout=10,
    read_timeout=120,
)


@dataclass(frozen=True)
class _Session:
    boto: Any
    small: SmallObjects


class Client:
    def __init__(self, bucket: str, access: Access) -> None:
        self.bucket, self._access = bucket, access
        self.link = link_to(f"s3://{bucket}", access.settings, is_measured=True)
        self._policy = policy_of(bucket, access.settings)
        self._session: _Session | None = None
        self._connecting = threading.Lock()
        self._drops = 0

    def request(self, operation: str, **arguments: Any) -> Any:
        return patiently(lambda: self.once(operation, **arguments))

    def once(self, operation: str, **arguments: Any) -> Any:
        """A `Body` is bytes, or `Chunks`."""
        send = functools.partial(self._send, operation, arguments)
        is_continuing = operation in {"upload_part", "complete_multipart_upload"}
        return self._policy.continuing_upload(send) if is_continuing else send()

    def chunks(self, key: str, start: int, size: int) -> Iterator[memoryview]:
        """As `Backend.chunks`."""
        wanted = {"Range": f"bytes={start}-{start + size - 1}"}
        with self._turn(key) as session:
            if start + size <= SMALL:
                headers = headers_of(session.boto, "GetObject", self._policy.arguments | wanted)
                if (small := session.small.send("GetObject", key, headers)) and len(small.body) <= size:
                    under_way(self.link, len(small.body))
                    yield memoryview(small.body)
                    return
            reply = session.boto.get_object(Bucket=self.bucket, Key=key, **wanted)
            if reply["ContentLength"] > size:
                reply["Body"].close()
                raise Refused(f"s3://{self.bucket}/{key}: the server does not serve ranges.", "NotImplemented")
            for chunk in _received(reply["Body"], reply["ContentLength"]):
                under_way(self.link, len(chunk))
                yield chunk

    @contextmanager
    def turn(self, key: str) -> Iterator[Any]:
        """Lend the boto3 client for one request, and turn its errors into ours."""
        with self._turn(key) as session:
            yield session.boto

    def _send(self, operation: str, arguments: Mapping[str, Any]) -> Any:
        with self._turn(arguments.get("Key") or arguments.get("Prefix", "")) as session:
            if callable(body := arguments.get("Body")):
                arguments = {**arguments, "Body": _Body(body, functools.partial(under_way, self.link))}
            elif body is not None:
                under_way(self.link, len(body))
                if operation == "put_object" and len(body) <= SMALL and (reply := self._put_small(session, arguments)):
                    return reply
            return getattr(session.boto, operation)(Bucket=self.bucket, **arguments)

    def _put_small(self, session: _Session, arguments: Mapping[str, Any]) -> dict[str, str] | None:
        headers = headers_of(session.boto, "PutObject", {**self._policy.arguments, **arguments})
        if not (reply := session.small.send("PutObject", arguments["Key"], headers, arguments["Body"])):
            return None
        names = header_names(session.boto.meta.service_model.operation_model("PutObject").output_shape)
        return {field: reply.headers[name] for field, name in names.items() if name in reply.headers}

    @contextmanager
    def _turn(self, key: str) -> Iterator[_Session]:
        place, session = f"s3://{self.bucket}/{key}", None
        try:
            session = self._connected()
            with self.link.turn():
                yield session
        except TrainflowError:
            raise
        except boto_errors.ClientError as error:
            ours = meaning(error.response, error.operation_name, place, self._access.settings)
            if isinstance(ours, Throttled) and session:
                self.link.throttled()
            elif isinstance(ours, KeysExpired):
                self._disconnect(session)
            raise ours from error
        except _DROPPED as error:
            if isinstance(cause := getattr(error, "kwargs", {}).get("error"), TrainflowError):
                raise cause from None  # From the local file that was being sent.
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StoreError(f"{place}: {error}. Name the endpoint's certificate in AWS_CA_BUNDLE.") from error
            # A server that refuses an expired key hangs up in the middle of a large body, and so gives no reason.
            if session is self._session:
                self._drops += 1
                if self._drops % 3 == 0:
                    self._disconnect(session)
            raise Hiccup(f"{place}: {error}") from error
        except boto_errors.NoCredentialsError:
            raise StoreError(f"{place}: no credentials. Set up the AWS environment, or name a block.") from None
        except boto_errors.BotoCoreError as error:
            raise StoreError(f"{place}: {error}") from error
        self._drops = 0

    def _connected(self) -> _Session:
        with self._connecting:
            if self._session is None:
                self._session = _connect(dict(self._access.keys() if self._access.keys else {}), self._policy)
            return self._session

    def _disconnect(self, session: _Session | None) -> None:
        """Hundreds of requests fail on the same keys, and only the first is to ask for new ones."""
        with self._connecting:
            if self._session is session:
                self._session = None


class _Body(io.RawIOBase):
    """Hands chunks to the HTTP client as they are, whatever size it asks for, which saves a copy of every byte."""

    def __init__(self, chunks: Chunks, count: Callable[[int], None]) -> None:
        self._chunks, self._count = chunks, count
        self._rest: Iterator[bytes | memoryview] | None = None

    def read(self, _size: int = -1) -> Any:
        self._rest = self._rest or iter(self._chunks())
        self._count(len(chunk := next(self._rest, b"")))
        return chunk

    def seek(self, _offset: int, _whence: int = 0) -> int:
        """botocore only ever rewinds, to follow a redirect."""
        self._rest = None
        return 0


def _received(body: Any, size: int) -> Iterator[memoryview]:
    try:
        while size:
            if not (chunk := body.read(min(size, BUFFER_SIZE))):  # Its `readinto` only copies what `read` gives.
                raise ConnectionError("the reply broke off")
            size -= len(chunk)
            yield memoryview(chunk)
    finally:
        if size:
            body.close()


@functools.cache
def _loader() -> Any:
    return botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


class _Given(NamedTuple):
    """Stands in for botocore's chain of places to look for keys."""

    credentials: Any

    def load_credentials(self) -> Any:
        return self.credentials


def _connect(options: dict[str, Any], policy: Policy) -> _Session:
    # A new session finds credentials afresh. It shares the parsed service models, which are most of its cost.
    session: Any = botocore.session.get_session()
    session.register_component("data_loader", _loader())
    # Its own parser of times takes two thirds of the time of a listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    key, secret, token = (options.pop(name, None) for name in _KEYS)
    if credentials := options.pop("credentials", None):
        session.register_component("credential_provider", _Given(credentials))
    elif key:
        session.set_credentials(key, secret, token)
    given = options.pop("config", None) or {}
    theirs: Any = given if isinstance(given, Config) else Config(**given)  # A job reads its options from JSON.
    # The checksum is in a signed header, so signing the body too would only hash it a second time.
    s3: Any = {**(theirs.s3 or {}), "payload_signing_enabled": False}
    try:
        client = session.create_client("s3", config=theirs.merge(_CONFIG).merge(Config(s3=s3)), **options)
    except ValueError as error:
        raise StoreError(f"{error}. Write the endpoint as https://host:port.") from None

    policy.apply_to(client)
    client.meta.events.register_last("before-call.s3", _skip_handshake)
    trusted = options.get("verify"), session.get_config_variable("ca_bundle"), os.getenv("REQUESTS_CA_BUNDLE"), True
    verify = next(one for one in trusted if one is not None)
    made = _Session(client, SmallObjects(client, session.get_credentials(), verify))
    # A client is full of cycles, so its hundreds of sockets would stay open until a full garbage collection.
    for close in client.close, made.small.close:
        weakref.finalize(made, close).atexit = False
    return made


def _skip_handshake(params: dict[str, Any], **_: object) -> None:
    params["headers"].pop("Expect", None)
