"""Keys to a bucket that stay valid: how they are made, and how a job comes by them.

A job's environment has the keys that were valid when it was submitted. Where those are temporary, it also has what
they were made from, and the name of a file in which a live flow keeps fresh ones.
"""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import botocore.session
from botocore import exceptions as boto_errors
from botocore.config import Config
from botocore.credentials import RefreshableCredentials, create_assume_role_refresher

from trainflow.errors import TrainflowError, TransientError
from trainflow.records import read_record
from trainflow.store.errors import Hiccup, StoreError

VARIABLE = "TRAINFLOW_KEY_SOURCE_SECRET"
"""By its name, its value is masked."""
RENEWED_BEFORE = 300
"""Seconds before they expire. botocore's own 15 minutes would renew the shortest keys for each request."""

_LAST_MOMENT = 60
_LOOK_AGAIN = 60
_IN_THE_ENVIRONMENT = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
# A compute node that reaches the bucket may have no way to STS, and must find that out soon.
_IMPATIENT = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard", "total_max_attempts": 2})


@dataclass(frozen=True)
class AccessKeys:
    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    expires: float | None = None
    """Where that is known. A token that someone pasted does not say."""

    @classmethod
    def of(cls, credentials: Any) -> Self:
        """What botocore's object has just now."""
        with _our_errors():
            frozen = credentials.get_frozen_credentials()
        expiry = getattr(credentials, "_expiry_time", None)  # It has no public name. The AWS CLI reads it so too.
        return cls(frozen.access_key, frozen.secret_key, frozen.token or None, expiry and expiry.timestamp())

    def expire_within(self, seconds: float) -> bool:
        return self.expires is not None and self.expires - time.time() < seconds


@dataclass(frozen=True)
class KeySource:
    """What keys are made from: some keys, a profile, or else this machine's chain, and then perhaps a role."""

    keys: AccessKeys | None = None
    profile: str | None = None
    region: str | None = None
    role: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The arguments of AssumeRole."""

    def credentials(self, *, from_environment: bool = True) -> Any:
        """botocore's object, which renews what can be renewed. None where this machine has no keys."""
        with _our_errors():
            session = botocore.session.Session(profile=self.profile)
            session.set_default_client_config(_IMPATIENT)
            if self.keys:
                session.set_credentials(self.keys.access_key, self.keys.secret_key, self.keys.token)
            elif not from_environment:
                session.get_component("credential_provider").remove("env")
            if not self.role:
                return session.get_credentials()
            sts = session.create_client("sts", region_name=self.region)
        assume = create_assume_role_refresher(sts, {"RoleSessionName": "trainflow", **self.role})
        return _renewing(_our_errors(f"the role {self.role['RoleArn']}")(assume), "assume-role")

    def for_elsewhere(self) -> Self:
        """With the keys that it would take from this process's environment, where a job has others."""
        key, secret, token = map(os.environ.get, _IN_THE_ENVIRONMENT)
        if self.keys or self.profile or not (key and secret):
            return self
        return replace(self, keys=AccessKeys(key, secret, token or None))


def default_region(profile: str | None) -> str | None:
    with _our_errors():
        region: str | None = botocore.session.Session(profile=profile).get_config_variable("region")
    return region


def job_variables(keys: AccessKeys, source: KeySource, fresh_keys: Path) -> dict[str, str]:
    """For a job's environment. `fresh_keys` is where its flow writes later ones."""
    variables = dict(zip(_IN_THE_ENVIRONMENT, (keys.access_key, keys.secret_key, keys.token or ""), strict=True))
    if keys.token:
        handed = {"keys": asdict(keys), "source": asdict(source.for_elsewhere()), "fresh_keys": str(fresh_keys)}
        variables[VARIABLE] = json.dumps(handed)
    return variables


def options_in_job(client: Mapping[str, Any]) -> Mapping[str, Any]:
    """A job's `Credentials`, from the options in its request."""
    if not (text := os.environ.get(VARIABLE)):
        return client
    handed = json.loads(text)
    source = handed["source"] | {"keys": handed["source"]["keys"] and AccessKeys(**handed["source"]["keys"])}
    keys = _JobKeys(AccessKeys(**handed["keys"]), KeySource(**source), Path(handed["fresh_keys"]))
    return {**client, "credentials": _renewing(keys.best, "trainflow")}


class _JobKeys:
    def __init__(self, first: AccessKeys, source: KeySource, fresh_keys: Path) -> None:
        self._first, self._source, self._fresh_keys = first, source, fresh_keys
        self._own: Any = None
        self._failed_at, self._failure = -math.inf, ""

    def best(self) -> dict[str, Any]:
        """A node's own chain comes last, since its instance role may have other rights than the login node's."""
        handed = self._handed()
        is_named = self._source.role or self._source.profile
        keys = (self._made_here() if is_named or handed.expire_within(RENEWED_BEFORE) else None) or handed
        if keys.expire_within(0):
            raise TransientError(
                f"The job's keys have expired, no flow has left it fresh ones, and its node can make none: "
                f"{self._failure} Give the block long-lived keys with its role, or keep a flow running."
            )
        # Keys that do not say when they expire may have been rotated.
        expires = datetime.fromtimestamp(keys.expires or time.time() + RENEWED_BEFORE + _LOOK_AGAIN, UTC)
        return {**asdict(keys), "expiry_time": expires.isoformat()}

    def _handed(self) -> AccessKeys:
        with suppress(OSError, TrainflowError):
            return AccessKeys(**read_record(self._fresh_keys))
        return self._first

    def _made_here(self) -> AccessKeys | None:
        if time.monotonic() - self._failed_at < _LOOK_AGAIN:  # Near their end, botocore asks for each request.
            return None
        try:
            if not isinstance(self._own, RefreshableCredentials):
                self._own = self._source.credentials(from_environment=False)
            if self._own and not (keys := AccessKeys.of(self._own)).expire_within(0):
                return keys
            self._failure = "it has no valid keys of its own."
        except TrainflowError as error:
            self._failure = str(error)
        self._own, self._failed_at = None, time.monotonic()
        return None


def _renewing(make: Callable[[], Any], method: str) -> Any:
    margins: dict[str, Any] = {"advisory_timeout": RENEWED_BEFORE, "mandatory_timeout": _LAST_MOMENT}
    return RefreshableCredentials.create_from_metadata(make(), make, method, **margins)


@contextmanager
def _our_errors(what: str = "its source") -> Iterator[None]:
    place = f"store.credentials: {what} gave no keys"
    try:
        yield
    except boto_errors.ClientError as error:
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code", "")
        can_pass = status >= 500 or status == 429 or any(word in code for word in ("Throttl", "Expired"))
        raise (Hiccup if can_pass else StoreError)(f"{place}: {str(error).rstrip('.')}. Check the block.") from error
    except (boto_errors.ConnectionError, boto_errors.HTTPClientError, boto_errors.CredentialRetrievalError) as error:
        raise Hiccup(f"{place}: {error}.") from error
    # botocore raises the second for keys that stay expired, and the third where it would ask for an MFA code.
    except (boto_errors.BotoCoreError, RuntimeError, EOFError) as error:
        raise StoreError(f"{place}: {str(error).rstrip('.')}. Check the block, or log in again.") from error
