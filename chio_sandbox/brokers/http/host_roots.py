"""The certificate authorities that the host's variables add, such as a company's. Every broker trusts them."""

import contextlib
import os
import ssl
from functools import cache

from chio_sandbox.kernel.network import SYSTEM_BUNDLES

ROOTS: list[str] = []  # as PEM; filled once, as the broker's process starts


@cache
def client_context(trusted: str = "") -> ssl.SSLContext:
    context = ssl.create_default_context()
    for root in ROOTS:
        with contextlib.suppress(ssl.SSLError):  # one that is malformed must not cost the others
            context.load_verify_locations(cadata=root)
    # A Python that was built elsewhere looks for the system's certificates in the wrong place.
    if not (ssl.get_default_verify_paths().cafile or os.environ.get("SSL_CERT_DIR")):
        for bundle in filter(os.path.isfile, SYSTEM_BUNDLES):
            context.load_verify_locations(bundle)
    if trusted:
        context.load_verify_locations(cadata=trusted)
        # The user named this certificate, so it needn't be a root, or pass the strict checks of one.
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
