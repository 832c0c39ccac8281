"""The certificates that the default pool trusts: those the environment names, else the system's."""

import functools
import os
import ssl
import sys

from agent_otel.core.errors import ConfigurationError


def context() -> ssl.SSLContext:
    return _context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _context(file: str | None, folder: str | None) -> ssl.SSLContext:
    if not (file or folder):
        return _system_trust()
    try:
        return ssl.create_default_context(cafile=file or None, capath=folder or None)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot load certificates from {file or folder} ({error}): "
            "point SSL_CERT_FILE at a PEM file, or unset it."
        ) from error


def _system_trust() -> ssl.SSLContext:
    import certifi
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if sys.platform in ("darwin", "win32"):
        return context
    # Elsewhere truststore reads the system's files again for each connection, which blocks the
    # loop for some 25 ms. So let it read them once, and keep the context that it filled.
    filled = context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost").context
    filled.sslobject_class = ssl.SSLObject
    if not filled.get_ca_certs():  # A bare container.
        filled.load_verify_locations(certifi.where())
    return filled
