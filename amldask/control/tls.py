"""A session's TLS key: one self-signed certificate that every member both presents and trusts."""

from __future__ import annotations

import datetime
import re
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

from amldask.control import process
from amldask.control.ports import host_and_port
from amldask.node import key as on_nodes
from amldask.node.messages import NO_TLS
from amldask.store import files

#: A rendered job may run on a schedule for years.
VALIDITY = datetime.timedelta(days=20 * 365)


def key_path(session: str) -> Path:
    return files.private_folder(session) / "key.pem"


def find_key(session: str, scheduler_id: str | None) -> Path:
    """Also for a session that has only joined one of this user's schedulers."""
    own = key_path(session)
    host = None if own.exists() else process.running().get(scheduler_id or "")
    return key_path(host.session) if host else own


def new_key(scheduler_id: str = "amldask-session") -> str:
    """The private key and its certificate, as PEM. The certificate tells anyone which scheduler answers."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, scheduler_id)])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    signed = builder.not_valid_before(now - day).not_valid_after(now + VALIDITY).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (private + signed.public_bytes(pem)).decode()


def is_whole(key: Path) -> bool:
    with suppress(OSError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(key)
        return True
    return False


def is_another(address: str, scheduler_id: str | None, timeout: float) -> bool:
    """Whether what listens there is certainly not this scheduler. It needs no key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with (
            socket.create_connection(host_and_port(address), timeout) as connection,
            context.wrap_socket(connection) as secure,
        ):
            named = re.search(rb"Scheduler-[0-9a-f-]{36}", secure.getpeercert(binary_form=True) or b"")
    except OSError as error:
        return address.startswith("tls://") and getattr(error, "reason", "") in NO_TLS
    return bool(named and scheduler_id and named[0].decode() != scheduler_id)


def security(key: Path | None) -> Any:
    return on_nodes.security(str(key) if key else None)
