"""How a store is reached: with whose keys, how fast, and with what a bucket's policy asks for."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from trainflow.config.fields import Section, Trimmed, format_size, parse_size

MOST_REQUESTS = 256
ARCHIVES = {"GLACIER", "DEEP_ARCHIVE"}
"""The storage classes whose objects cannot be read until someone asks for them back."""

_SLOWEST = 2**16


def _bytes_a_second(value: object) -> int:
    text = str(value).strip()
    if re.search(r"(bits?(/s)?|bps|(?-i:[KMG]b)/s)$", text, re.IGNORECASE):
        raise ValueError(f"{text!r} reads as bits. Write bytes a second, such as 125M/s for a gigabit.")
    try:
        rate = parse_size(re.sub(r"\s*/\s*s(ec)?$", "", text, flags=re.IGNORECASE))
    except ValueError:
        raise ValueError(f"{text!r} is not a rate. Write bytes a second with a unit, such as 200M/s.") from None
    if rate < _SLOWEST:
        raise ValueError(f"at {text} a server would hang up. Write at least {format_size(_SLOWEST)}/s.")
    return rate


def _encryption(value: Any) -> Any:
    """As the console, the CLI and rclone spell each."""
    names = {"sse-s3": "AES256", "aes256": "AES256", "sse-kms": "aws:kms", "kms": "aws:kms", "dsse-kms": "aws:kms:dsse"}
    return names.get(value.strip().lower(), value.strip().lower()) if isinstance(value, str) else value


def _storage_class(text: str) -> str:
    if not re.fullmatch(r"\w+", name := re.sub("[- ]", "_", text.upper()), re.ASCII):
        raise ValueError(f"{text!r} is not a storage class. Write one such as STANDARD_IA.")
    if name in ARCHIVES:
        raise ValueError(f"an object in {name} cannot be read back. Write GLACIER_IR, or archive by a lifecycle rule.")
    return name


def _acl(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


Rate = Annotated[
    int,
    BeforeValidator(_bytes_a_second, json_schema_input_type=str),
    PlainSerializer(lambda rate: f"{format_size(rate)}/s", return_type=str),
]
Encryption = Annotated[Literal["AES256", "aws:kms", "aws:kms:dsse"], BeforeValidator(_encryption)]
Acl = Annotated[
    Literal[
        "private",
        "bucket-owner-full-control",
        "bucket-owner-read",
        "authenticated-read",
        "aws-exec-read",
        "public-read",
        "public-read-write",
    ],
    BeforeValidator(_acl),
]
Tags = dict[Annotated[str, Field(min_length=1, max_length=128)], Annotated[str, Field(max_length=256)]]


class Connection(Section):
    """The keys of `store` that every command needs, also one that has only a URL."""

    credentials: Annotated[str | None, Trimmed] = Field(default=None, pattern=r"^([a-z0-9-]+/)?[a-z0-9-]+$")
    """The name of an AWS Credentials or MinIO Credentials block. The default is the usual AWS environment."""
    concurrency: int | None = Field(default=None, ge=1, le=MOST_REQUESTS)
    """How many requests are in flight. By default their number grows until throughput stops rising."""
    max_bandwidth: Rate | None = None
    """The bytes a second that one process may send and fetch, such as `200M/s`."""
    encryption: Encryption | None = None
    """Server-side encryption: `AES256`, `aws:kms` or `aws:kms:dsse`. With a `kms_key`, the default is `aws:kms`."""
    kms_key: Annotated[str | None, Trimmed] = Field(default=None, pattern=r"^[!-~]+$")
    """The id, alias or ARN of the KMS key. The default is the bucket's."""
    storage_class: Annotated[str, Trimmed, AfterValidator(_storage_class)] | None = None
    """The storage class of every object, such as `STANDARD_IA`."""
    acl: Acl | None = None
    """The canned ACL of every object, such as `bucket-owner-full-control`."""
    tags: Tags = Field(default_factory=dict, max_length=10)
    """The tags of every object, such as `{team: vision}`."""
    requester_pays: bool = False
    """Agree to pay for the requests to a bucket that asks for that."""

    @model_validator(mode="after")
    def _key_fits(self) -> Self:
        if self.kms_key and self.encryption == "AES256":
            raise ValueError("AES256 takes no kms_key. Write `encryption: aws:kms`, or leave the key out.")
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"tags"}))

    @property
    def connection(self) -> "Connection":
        """These keys alone, of a section that has more."""
        return Connection.model_construct(**{key: getattr(self, key) for key in Connection.model_fields})
