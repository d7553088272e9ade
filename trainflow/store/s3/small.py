"""Many small objects, through the AWS CRT's client. botocore spends three times its CPU, all under the GIL.

It is only a shortcut for requests that go well. botocore finds the region, the address and the keys, and sends the
first requests. It also repeats any that fails here, so errors have one meaning.
"""

import io
import os
import re
import threading
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from awscrt import auth, http, s3
from awscrt import io as crt_io
from botocore.httpsession import get_cert_path

from trainflow import disk

SMALL = 2**17
"""The CRT holds a whole body in memory."""
FEW = 24
"""So many are not worth a second client."""

_TIMEOUT = 15
"""The CRT repeats a request for minutes, also one that can never work."""
_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]*/\d+/([^/]+)/s3/")


class Reply(NamedTuple):
    headers: dict[str, str]
    """By their names in lower case."""
    body: bytes


class _Route(NamedTuple):
    bucket: SplitResult
    region: str


class SmallObjects:
    """Belongs to one boto3 client."""

    def __init__(self, boto: Any, credentials: Any, verify: bool | str) -> None:
        self._credentials, self._verify = credentials, verify
        self._route: _Route | None = None
        self._crt: Any = None
        self._signing: tuple[Any, Any] = None, None
        self._asked, self._lock, self._process = 0, threading.Lock(), os.getpid()
        # The CRT has its own rules for proxies, and must not go where botocore would not.
        config = boto.meta.config
        self._is_off = bool(config.proxies or config.client_cert or urllib.request.getproxies().keys() - {"no"})
        boto.meta.events.register_last("request-created.s3", self._note_route)  # After the signer.

    def send(self, operation: str, key: str, headers: Mapping[str, str], body: bytes | None = None) -> Reply | None:
        """None where botocore is to send it."""
        self._asked += 1
        if self._is_off or self._asked <= FEW or not (route := self._route) or self._process != os.getpid():
            return None
        method, path = "GET" if body is None else "PUT", route.bucket.path + _quoted(key)
        all_headers = http.HttpHeaders([("Host", route.bucket.netloc), *headers.items()])
        received: list[tuple[str, str]] = []
        chunks: list[bytes] = []
        request = self._client(route).make_request(
            type=s3.S3RequestType.DEFAULT,
            operation_name=operation,
            request=http.HttpRequest(method, path, all_headers, io.BytesIO(body) if body else None),
            signing_config=self._signing_config(route),
            on_headers=lambda headers, **_: received.extend(headers),
            on_body=lambda chunk, **_: chunks.append(chunk),
        )
        try:
            error = request.finished_future.exception(_TIMEOUT)
        except BaseException as interruption:
            request.cancel()
            if not isinstance(error := interruption, TimeoutError):
                raise
        if not error:
            return Reply({name.lower(): value for name, value in received}, b"".join(chunks))
        # The CRT has repeated it already, in silence. From here on the link is to hear of each refusal.
        self._is_off = self._is_off or getattr(error, "status_code", None) not in {404, 412}
        return None

    def close(self) -> None:
        """The CRT hangs up once nothing refers to its client."""
        self._crt = None

    def _note_route(self, request: Any, operation_name: str, **_: object) -> None:
        if operation_name not in {"PutObject", "GetObject"}:
            return
        key, signed = _quoted(request.context["input_params"]["Key"]), request.headers.get("Authorization", "")
        if request.url.endswith(key) and (found := _SIGNED_FOR.match(signed)):
            self._route = _Route(urlsplit(request.url.removesuffix(key)), found[1])

    def _client(self, route: _Route) -> Any:
        with self._lock:
            if self._crt is None:
                is_secure = route.bucket.scheme == "https"
                self._crt = s3.S3Client(
                    region=route.region,
                    tls_mode=s3.S3RequestTlsMode.ENABLED if is_secure else s3.S3RequestTlsMode.DISABLED,
                    tls_connection_options=self._tls() if is_secure else None,
                    throughput_target_gbps=100.0,  # Which allows 250 connections. The link decides how many are used.
                    memory_limit=2**30,  # The least that it takes.
                )
            return self._crt

    def _tls(self) -> Any:
        options = crt_io.TlsContextOptions()
        trusted = self._verify if isinstance(self._verify, str) else str(get_cert_path(True))
        if not self._verify:
            options.verify_peer = False
        elif disk.is_dir(Path(trusted)):
            options.override_default_trust_store_from_path(ca_dirpath=trusted)
        else:
            options.override_default_trust_store_from_path(ca_filepath=trusted)
        return crt_io.ClientTlsContext(options).new_connection_options()

    def _signing_config(self, route: _Route) -> Any:
        keys = self._credentials.get_frozen_credentials()
        made_for, config = self._signing
        if made_for != (keys, route.region):
            provider = auth.AwsCredentialsProvider.new_static(keys.access_key, keys.secret_key, keys.token or None)
            config = s3.create_default_s3_signing_config(region=route.region, credential_provider=provider)
            self._signing = (keys, route.region), config
        return config


def _quoted(key: str) -> str:
    return quote(key, safe="/~")
