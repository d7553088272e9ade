"""What an S3 server's error means: that it may pass, or who has to do what."""

from typing import Any

from botocore.retries.standard import RetryContext, ThrottledRetryableChecker, TransientRetryableChecker

from trainflow.config.connection import Connection
from trainflow.errors import TrainflowError
from trainflow.store.errors import Archived, Hiccup, NotFound, Overtaken, Refused

DENIED = {"AccessDenied", "403"}

_MISMATCH = {"BadDigest", "InvalidDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
# The reply to a HEAD has no body to say which 400 it is.
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "RequestExpired", "400"}
_PASSING = {"IncompleteBody", "InternalError", "OperationAborted", "ConditionalRequestConflict"}
"""Those that botocore would not repeat."""
_OVERTAKEN = {"PreconditionFailed", "NoSuchUpload", "InvalidPart"}
_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or correct the URL or the endpoint.",
    "InvalidAccessKeyId": "Check the credentials, and that they belong to this endpoint.",
    "SignatureDoesNotMatch": "Check the secret key.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "InvalidStorageClass": "Change store.storage_class.",
    "AccessControlListNotSupported": "Leave out store.acl.",
    "InvalidTag": "Change store.tags.",
}
_ACTIONS = {
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "ListObjectsV2": "s3:ListBucket",
    "DeleteObject": "s3:DeleteObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "ListParts": "s3:ListMultipartUploadParts",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
}
"""Any other operation writes."""


class Mismatch(Hiccup):
    """The server found that the bytes do not have the checksum that came with them."""


class Throttled(Hiccup):
    """The server wants fewer requests."""


class KeysExpired(Hiccup):
    """New ones may work."""


def meaning(response: Any, operation: str, place: str, settings: Connection) -> TrainflowError:
    """Of the response in botocore's `ClientError`."""
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = response.get("Error", {}).get("Code") or str(status)
    text = f"{place}: {code}: {response.get('Error', {}).get('Message') or 'no reason given'}".rstrip(".") + "."
    context = RetryContext(1, parsed_response=response)
    if code in _MISMATCH:
        return Mismatch(text)
    if status in {429, 503} or ThrottledRetryableChecker().is_retryable(context):
        return Throttled(text)
    if code in _EXPIRED:
        return KeysExpired(text)
    is_the_servers_fault = status >= 500 and status != 501
    if is_the_servers_fault or status == 408 or code in _PASSING or TransientRetryableChecker().is_retryable(context):
        return Hiccup(text)
    if code in _OVERTAKEN:
        return Overtaken(f"{place} was written by another process meanwhile ({code}).")
    if code in {"NoSuchKey", "404"}:
        return NotFound(f"{place} does not exist.")
    if code == "InvalidObjectState":
        return Archived.at(place)
    return Refused(f"{text} {_remedy(code, operation, settings)}".rstrip(), code)


def actions_for(operation: str, settings: Connection) -> list[str]:
    """What a policy has to allow for a request."""
    uses_kms = bool(settings.kms_key) or settings.encryption not in (None, "AES256")
    if action := _ACTIONS.get(operation):
        return [action, "kms:Decrypt"] if uses_kms and action == "s3:GetObject" else [action]
    needed = {
        "s3:PutObject": True,
        "s3:PutObjectTagging": bool(settings.tags),
        "s3:PutObjectAcl": bool(settings.acl),
        "kms:GenerateDataKey": uses_kms,
        "kms:Decrypt": uses_kms,
    }
    return [action for action, is_needed in needed.items() if is_needed]


def _remedy(code: str, operation: str, settings: Connection) -> str:
    if code.startswith(("KMS.", "kms:")):
        return "Check store.kms_key."
    if code not in DENIED:
        return _REMEDIES.get(code, "")
    sentences = [f"These credentials need {', '.join(actions_for(operation, settings))} here."]
    if operation not in _ACTIONS:
        keys = "store.encryption, kms_key, storage_class, acl or tags"
        sentences.append(f"If they have that, the bucket's policy may demand other values of {keys}.")
    elif not settings.requester_pays:
        sentences.append("Someone else's bucket may also need store.requester_pays.")
    return " ".join(sentences)
