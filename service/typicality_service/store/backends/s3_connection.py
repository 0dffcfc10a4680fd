"""A process's S3 clients, with the credentials, region and endpoint that the AWS CLI would use."""

import os
import threading
from datetime import timedelta
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError
from cachetools import LRUCache, cached
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.store import S3Store

from typicality.errors import ServiceError

# obstore's own retries last about a second. They spare a long listing or a multipart upload from restarting.
RETRY_CONFIG: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=20)}
# How long obstore caches credentials. botocore renews those that have less than this left.
CREDENTIAL_TTL = timedelta(minutes=10)
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
TRUE_VALUES = {"1", "true", "on", "yes", "y"}  # as obstore parses them
IMPORTING_PROCESS_ID = os.getpid()


class S3Connection:
    """The clients for one set of AWS_* variables, one per bucket.

    Attributes:
        has_responded: Whether the endpoint has sent a response, which shows that its address is right.
        checked_locations: The s3:// URLs that passed the check for conditional puts.
    """

    def __init__(self) -> None:
        self.has_responded = False
        self.checked_locations: set[str] = set()
        self._lock = threading.Lock()
        self.reload_settings()

    def reload_settings(self) -> None:
        """Read the variables and the files in ~/.aws, and discard the clients that used earlier values."""
        try:
            settings = _load_client_settings()
        except (BotoCoreError, ClientError) as error:
            raise ServiceError(f"cannot load the AWS credentials: {error}") from error
        with self._lock:
            self._settings = settings
            self._clients: dict[str, S3Store] = {}

    def get_client(self, bucket: str) -> S3Store:
        _check_not_forked()
        with self._lock:
            if bucket not in self._clients:
                self._clients[bucket] = S3Store(bucket, retry_config=RETRY_CONFIG, **self._settings)
            return self._clients[bucket]


def get_connection() -> S3Connection:
    """Return this process's connection for the current values of the AWS_* variables."""
    _check_not_forked()
    return _open_connection(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@cached(LRUCache(maxsize=8), condition=threading.Condition())
def _open_connection(_cache_key: frozenset[tuple[str, str]]) -> S3Connection:
    return S3Connection()


def _check_not_forked() -> None:
    if os.getpid() != IMPORTING_PROCESS_ID:  # obstore would deadlock on the parent process's threads
        raise ServiceError('S3 cannot be used in a fork of a process that used it; start with "spawn"')


def _load_client_settings() -> dict[str, Any]:
    """Return the keyword arguments of `S3Store`. obstore reads the remaining AWS_* variables itself."""
    session = botocore.session.Session()
    # These are always passed, because obstore would use an empty variable as a value.
    settings: dict[str, Any] = {
        "region": os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1",
        "virtual_hosted_style_request": os.environ.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST") or False,
        "allow_http": False,
    }
    if endpoint := _find_endpoint(session):
        settings["endpoint"] = endpoint
        if endpoint.startswith("http://"):
            if (os.environ.get("AWS_ALLOW_HTTP") or "true").lower() not in TRUE_VALUES:
                raise ServiceError("the S3 endpoint starts with http://, which AWS_ALLOW_HTTP forbids")
            settings["allow_http"] = True  # `client_options` would discard variables such as AWS_TIMEOUT
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() not in TRUE_VALUES:
        if session.get_credentials() is None:
            raise ServiceError(
                "no AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket"
            )
        provider = Boto3CredentialProvider(session, ttl=CREDENTIAL_TTL)
        provider()  # a login or an MFA prompt must not run within a request's timeout
        settings["credential_provider"] = provider
    return settings


def _find_endpoint(session: botocore.session.Session) -> str | None:
    """Return the endpoint's URL from the variables, else from the profile, or None for AWS's default."""
    endpoints = {name: os.environ.get(name) for name in ENDPOINT_VARIABLES}
    if not session.get_config_variable("ignore_configured_endpoint_urls"):
        profile = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        endpoints["endpoint_url in the AWS profile"] = (
            services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url") or None
        )
    for source, endpoint in endpoints.items():
        if endpoint is not None:
            if not endpoint.startswith(("http://", "https://")):  # obstore would panic
                raise ServiceError(f"{source} must be a URL that starts with http:// or https://")
            return endpoint
    return None
