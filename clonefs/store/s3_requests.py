"""Requests through boto3: which failures are ridden out, for how long, and what the user is then told."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import tenacity
import urllib3.exceptions
from botocore import exceptions as boto

from clonefs.errors import ClonefsError, StoreError
from clonefs.store.s3_access import Access

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

OUTAGE_SECONDS = 30.0
"""How long a request is retried. A store that goes silent can add two `STALL_SECONDS` to this."""

# Enough to pass over a blip or reload credentials, where the cause is probably a wrong setting.
BRIEF_ATTEMPTS = 3
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
CREDENTIAL_CODES = EXPIRED_CODES | {
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
}
NEXT_STEPS = {
    "AccessDenied": "Check the credentials, and what their policy allows on this bucket.",
    "InvalidObjectState": "Restore the object from its archive first.",
    "RequestTimeTooSkewed": "Set this host's clock.",
}
CREDENTIALS_STEP = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or log in again."
BROKEN_REPLY = (boto.HTTPClientError, boto.IncompleteReadError, urllib3.exceptions.HTTPError)

Reply = TypeVar("Reply")


class Requests:
    def __init__(self, access: Access, worked_before: Callable[[], bool]) -> None:
        self._access = access
        self._worked_before = worked_before
        self._has_worked = False

    def send(
        self, action: str, request: Callable[["S3Client"], Reply], *, once: bool = False, copies: bool = False
    ) -> Reply:
        """Call `request` until it succeeds. `action` completes "Cannot …" in the error if it never does."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=2),
            stop=tenacity.stop_after_attempt(1) if once else self._has_waited_enough,
            reraise=True,
        )
        try:
            return retrying(lambda: self._attempt(request, copies))
        # botocore raises ValueError for an endpoint that it cannot use.
        except (boto.BotoCoreError, boto.ClientError, urllib3.exceptions.HTTPError, ValueError) as error:
            if isinstance(error, ClonefsError):
                raise
            raise StoreError(" ".join(f"Cannot {action}: {self._explain(error)}".split())) from error

    def _attempt(self, request: Callable[["S3Client"], Reply], copies: bool) -> Reply:
        session = self._access.session()
        try:
            reply = request(session.copying_client() if copies else session.client)
        except boto.ClientError as error:
            if code_of(error) in CREDENTIAL_CODES:
                self._access.forget(session)
            else:
                self._has_worked = True
            raise
        self._has_worked = True
        return reply

    def _has_waited_enough(self, state: tenacity.RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        code = code_of(error)
        if code in CREDENTIAL_CODES - EXPIRED_CODES:
            return state.attempt_number >= BRIEF_ATTEMPTS
        if not (self._has_worked or self._worked_before()):
            if isinstance(error, boto.NoCredentialsError | boto.ConnectTimeoutError):
                return True
            if code or not isinstance(error, BROKEN_REPLY):
                return state.attempt_number >= BRIEF_ATTEMPTS
        # One long transfer can outlast the limit by itself, and still deserves another try.
        return state.attempt_number > 1 and (state.seconds_since_start or 0) >= OUTAGE_SECONDS

    def _explain(self, error: Exception) -> str:
        server = self._access.endpoint or "its endpoint"
        if isinstance(error, boto.ClientError):
            code = code_of(error)
            if code == "NoSuchBucket":
                bucket = error.response["Error"].get("BucketName", self._access.bucket)
                return f"the bucket {bucket} does not exist. Create it, or check its name and the endpoint."
            if code in CREDENTIAL_CODES:
                fault = "have expired" if code in EXPIRED_CODES else "were rejected"
                return f"the credentials {fault} ({code}). {CREDENTIALS_STEP}"
            message = str(error.response.get("Error", {}).get("Message") or "no reason given").rstrip(".")
            step = "Try again once the store is well." if _may_pass(error) else "Check the store's settings."
            return f"the store answered {code} ({message}). {NEXT_STEPS.get(code, step)}"
        if isinstance(error, boto.NoCredentialsError):
            return f"no AWS credentials were found. {CREDENTIALS_STEP}"
        if isinstance(error, boto.SSLError):
            return (
                f"TLS with {server} failed ({error.kwargs['error']}). Check the endpoint and AWS_CA_BUNDLE."
            )
        if isinstance(error, boto.ConnectionError):
            server = "/".join(str(error.kwargs.get("endpoint_url", server)).split("/")[:3])
            return f"no connection to {server} could be made. Check the endpoint, and that the server is up."
        if isinstance(error, BROKEN_REPLY):
            return f"{server} has not answered for {OUTAGE_SECONDS:g} s. Check the network and the server."
        return f"{str(error).rstrip('.')}. Check your AWS settings."


def code_of(error: BaseException | None) -> str:
    """S3's code for an error, or for the one that `Requests.send` gave up on."""
    error = error.__cause__ if isinstance(error, StoreError) else error
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, boto.ClientError) else ""


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in PASSING_STATUSES or code_of(error) in PASSING_CODES | CREDENTIAL_CODES
    renewal_failed = (boto.CredentialRetrievalError, boto.NoCredentialsError)
    return isinstance(error, (boto.ConnectionError, *BROKEN_REPLY, *renewal_failed))
