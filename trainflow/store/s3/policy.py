"""What a bucket's policy asks for, on each request that has a place for it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from trainflow.config.connection import Connection
from trainflow.store.errors import Refused
from trainflow.store.s3.refusals import DENIED

T = TypeVar("T")


class Policy:
    """Of one bucket."""

    def __init__(self, settings: Connection) -> None:
        arguments = {
            "ServerSideEncryption": settings.encryption or (settings.kms_key and "aws:kms"),
            "SSEKMSKeyId": settings.kms_key,
            "StorageClass": settings.storage_class,
            "ACL": settings.acl,
            "Tagging": urlencode(settings.tags, quote_via=quote),
            "RequestPayer": "requester" if settings.requester_pays else None,
        }
        self.arguments = {name: value for name, value in arguments.items() if value}
        """As boto3 names them."""
        self._is_judged_per_part = False

    def apply_to(self, boto: Any) -> None:
        def add_arguments(params: dict[str, Any], model: Any, **_: object) -> None:
            params.update({name: value for name, value in self.arguments.items() if name in model.input_shape.members})

        def add_headers(params: dict[str, Any], **_: object) -> None:
            if self._is_judged_per_part:
                params["headers"].update(headers_of(boto, "CreateMultipartUpload", self.arguments))

        boto.meta.events.register("provide-client-params.s3", add_arguments)
        for operation in "UploadPart", "CompleteMultipartUpload":
            boto.meta.events.register(f"before-call.s3.{operation}", add_headers)

    def continuing_upload(self, request: Callable[[], T]) -> T:
        """AWS judges a multipart upload by its first request, and refuses these headers later. MinIO judges each."""
        had_headers = self._is_judged_per_part
        try:
            return request()
        except Refused as denial:
            if denial.code not in DENIED or had_headers or not self.arguments:
                raise
            self._is_judged_per_part = True
            try:
                return request()
            except Refused:
                self._is_judged_per_part = False
                raise denial from None


@functools.cache
def policy_of(bucket: str, settings: Connection) -> Policy:
    """Shared, so that what the probe's small part has shown is known before a large one is sent."""
    return Policy(settings)


def headers_of(boto: Any, operation: str, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Those of a request's arguments that travel as headers."""
    names = header_names(boto.meta.service_model.operation_model(operation).input_shape)
    return {names[field]: str(value) for field, value in arguments.items() if field in names}


@functools.lru_cache(8)
def header_names(shape: Any) -> dict[str, str]:
    """By the field that boto3 has for each."""
    places = {field: member.serialization for field, member in shape.members.items()}
    return {field: place["name"].lower() for field, place in places.items() if place.get("location") == "header"}
