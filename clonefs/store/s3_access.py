"""Where a bucket is and who we are to it, by boto3's usual chain."""

import os
import re
import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from msgspec import Struct

from clonefs.errors import InvalidInput
from clonefs.forks import reset_in_child

if TYPE_CHECKING:
    from botocore.credentials import Credentials
    from mypy_boto3_s3 import S3Client

STALL_SECONDS = 15.0
"""A connection that is silent for this long has failed."""
COPY_SECONDS = 300.0
"""The same while the server copies, as it may say nothing until it is done."""

CONNECTIONS = 64
DEFAULT_REGION = "us-east-1"
KEY_SETTINGS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
PLAIN_SETTINGS = {*KEY_SETTINGS, "region", "endpoint_url", "ca_bundle", "output", "cli_pager"}
PLAIN_VARIABLES = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|CA_BUNDLE"
    r"|PROFILE|(CONFIG|SHARED_CREDENTIALS)_FILE|EC2_METADATA_DISABLED|PAGER|DEFAULT_OUTPUT)"
)
# Other partitions, and other kinds of bucket, have host names that only botocore knows.
PLAIN_REGION = re.compile(r"(us|eu|ap|ca|sa|me|af|il|mx)-(?!iso)[a-z]+-\d+")
PLAIN_BUCKET = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


class Route(Struct, frozen=True):
    """All that it takes to send a signed request to one bucket."""

    bucket_url: str
    region: str
    ca_bundle: str | None
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return f"Route({self.bucket_url})"


class Session(Struct, frozen=True):
    client: "S3Client"
    credentials: "Credentials"
    bucket_url: str
    ca_bundle: str | None
    #: Gives a client that waits `COPY_SECONDS`.
    copying_client: "Callable[[], S3Client]"


class Access:
    """Resolves settings when they are first needed, and again once the store has refused them."""

    def __init__(self, bucket: str, endpoint: str | None) -> None:
        if endpoint and not re.fullmatch(r"https?://[^\s@/?#]+(/[^\s?#]*)?", endpoint):
            # Not echoed, as it may hold a password.
            raise InvalidInput("The endpoint must look like https://host:port, with no user or password.")
        self.bucket = bucket
        self.endpoint = endpoint.rstrip("/") if endpoint else None
        self._lock = threading.Lock()
        self._bucket_region: str | None = None
        self._plain_route: Route | None = None
        self._session: Session | None = None
        reset_in_child(self, Access._leave_to_parent)

    def _leave_to_parent(self) -> None:
        """Two processes on one kept-alive connection would each take the other's bytes for their own."""
        self._lock, self._session = threading.Lock(), None

    def route(self) -> Route:
        if self._session is None:
            self._plain_route = self._plain_route or _plain_route(self.bucket, self.endpoint)
            if self._plain_route and not self._bucket_region:
                return self._plain_route
        session = self.session()
        # botocore renews a role's credentials here, minutes before they expire.
        keys = session.credentials.get_frozen_credentials()
        return Route(
            session.bucket_url,
            session.client.meta.region_name,
            session.ca_bundle,
            keys.access_key or "",
            keys.secret_key or "",
            keys.token,
        )

    def session(self) -> Session:
        with self._lock:
            self._session = session = self._session or self._new_session()
            return session

    def forget(self, stale: Session) -> None:
        """Have the next request read the settings again, unless another thread has already seen to it."""
        with self._lock:
            if self._session is stale:
                self._session = self._plain_route = None

    def _new_session(self) -> Session:
        import boto3
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import NoCredentialsError

        settings = botocore.session.get_session()
        chain = boto3.Session(botocore_session=settings)
        credentials = chain.get_credentials()
        if credentials is None:
            raise NoCredentialsError
        region = self._bucket_region or chain.region_name or os.environ.get("AWS_REGION") or DEFAULT_REGION
        config = Config(
            signature_version="s3v4",
            connect_timeout=STALL_SECONDS,
            read_timeout=STALL_SECONDS,
            max_pool_connections=CONNECTIONS,
            # Its own retries would miss a body that is cut short, and have no time limit.
            retries={"mode": "standard", "total_max_attempts": 1},
            # Several other stores reject the checksums that it adds by default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        client = chain.client("s3", region, endpoint_url=self.endpoint, config=config)
        signed = urlsplit(client.generate_presigned_url("head_bucket", {"Bucket": self.bucket}))
        bucket_url = signed._replace(query="").geturl().rstrip("/")
        # Only presigned URLs use Amazon's global host, which redirects for a new bucket.
        bucket_url = re.sub(r"(?<=[./])s3(?=\.amazonaws\.com)", f"s3.{region}", bucket_url)
        ca_bundle = settings.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")

        @cache
        def copying_client() -> "S3Client":
            patient = config.merge(Config(read_timeout=COPY_SECONDS))
            with self._lock:
                return chain.client("s3", region, endpoint_url=self.endpoint, config=patient)

        session = Session(client, credentials, bucket_url, ca_bundle, copying_client)

        def follow_bucket(response_dict: dict[str, dict[str, str]] | None, **_: object) -> None:
            # botocore follows a redirect by itself; the route has to learn of it too.
            actual = response_dict and response_dict["headers"].get("x-amz-bucket-region")
            if actual and actual != region:
                self._bucket_region = actual
                self.forget(session)

        client.meta.events.register("response-received.s3", follow_bucket)
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        return session


def _add_md5(**event: object) -> None:
    """Stores that predate the newer checksums refuse a bulk delete without this one."""
    from botocore.awsrequest import AWSRequest
    from botocore.utils import calculate_md5

    request = event["request"]
    if isinstance(request, AWSRequest) and "Content-MD5" not in request.headers:
        request.headers["Content-MD5"] = calculate_md5(request.data)


def _plain_route(bucket: str, endpoint: str | None) -> Route | None:
    """What boto3 would resolve, where that is just fixed keys: loading it takes half a second."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_") and value}
    profile = _profile(variables)
    if (
        profile is None
        or profile.keys() - PLAIN_SETTINGS
        or not all(map(PLAIN_VARIABLES.fullmatch, variables))
    ):
        return None
    keys = [variables.get(name.upper()) for name in KEY_SETTINGS]
    access_key, secret_key, token = keys if keys[0] else [profile.get(name) for name in KEY_SETTINGS]
    region = variables.get("AWS_DEFAULT_REGION") or profile.get("region") or variables.get("AWS_REGION")
    region = region or DEFAULT_REGION
    endpoint = endpoint or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
    if endpoint := endpoint or profile.get("endpoint_url"):
        bucket_url = f"{endpoint.rstrip('/')}/{bucket}"
    elif PLAIN_REGION.fullmatch(region) and PLAIN_BUCKET.fullmatch(bucket):
        bucket_url = f"https://{bucket}.s3.{region}.amazonaws.com"
    else:
        return None
    if not (access_key and secret_key):
        return None
    ca_bundle = variables.get("AWS_CA_BUNDLE") or profile.get("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
    return Route(bucket_url, region, ca_bundle, access_key, secret_key, token)


def _profile(variables: dict[str, str]) -> dict[str, str] | None:
    """The chosen profile from both files, or None where botocore has to settle or explain something."""
    from botocore.configloader import load_config, raw_config_parse
    from botocore.exceptions import ConfigNotFound

    name = variables.get("AWS_PROFILE", "default")
    try:
        config = load_config(variables.get("AWS_CONFIG_FILE", "~/.aws/config"))["profiles"].get(name, {})
    except ConfigNotFound:
        config = {}
    try:
        keys = raw_config_parse(variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).get(
            name, {}
        )
    except ConfigNotFound:
        keys = {}
    if config.keys() & KEY_SETTINGS or ("AWS_PROFILE" in variables and not (config or keys)):
        return None
    return {**config, **keys}
