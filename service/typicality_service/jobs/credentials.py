"""Mutual TLS credentials for Dask, which executes any code that a connected peer sends.

A cluster has one private key and one self-signed certificate. Every process presents that certificate and
trusts no other.
"""

import os
import ssl
import stat
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security

from typicality.core.filesystem import IS_WINDOWS
from typicality.errors import InputError
from typicality_service.settings import get_state_directory


def create_temporary_credentials() -> Security:
    """Credentials for one embedded cluster. `Security.temporary()` would expire after a year of uptime."""
    return _create_security(_generate_pem())


def ensure_shared_credentials() -> None:
    """Create the shared credentials file with mode 0600, unless it exists."""
    path = _get_shared_path()
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
        temporary_file.write(_generate_pem())
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        with suppress(FileExistsError):  # a concurrent scheduler created it first
            path.hardlink_to(temporary_file.name)


def load_shared_credentials() -> Security:
    """The credentials that `typicality scheduler` created.

    Raises:
        InputError: The file is missing, is invalid, or has permissions for the group or for others.
    """
    path = _get_shared_path()
    if not path.exists():
        raise InputError(
            f"the cluster credentials file {path} does not exist: `typicality scheduler` creates it, "
            "and every other machine needs a copy"
        )
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o077 and not IS_WINDOWS:  # on Windows, ACLs control access and the mode is always 0666
        raise InputError(f"{path} contains a private key but has mode {mode:04o}: run `chmod 600` on it")
    security = _create_security(str(path))
    try:
        security.get_connection_args("client")
    except ssl.SSLError as error:
        raise InputError(f"{path} does not contain a PEM certificate and its private key: {error}") from error
    return security


def _get_shared_path() -> Path:
    # Not in the store: read access to a bucket or to a backup must not allow code execution on the workers.
    return get_state_directory() / "cluster.pem"


def _create_security(pem: str) -> Security:
    """`pem` is the certificate and the private key, as PEM text or as the path of a PEM file."""
    roles = ("client", "scheduler", "worker")
    fields = {f"tls_{role}_{field}": pem for role in roles for field in ("cert", "key")}
    return Security(
        require_encryption=True, tls_ca_file=pem, tls_min_version=ssl.TLSVersion.TLSv1_3, **fields
    )


def _generate_pem() -> str:
    """A new certificate and private key. The validity period is unbounded, so clock skew has no effect."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "typicality-cluster")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
    ).sign(key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    key_pem = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(encoding) + key_pem).decode()
