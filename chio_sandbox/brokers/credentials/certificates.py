"""A run's certificate authority, and the certificates that it shows the worker. No key is ever in a file on disk."""

import datetime
import ipaddress
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from chio_sandbox.brokers.credentials.credential import CertificateAuthority
from chio_sandbox.kernel import network
from chio_sandbox.linux import descriptors, files

_PEM = serialization.Encoding.PEM
_DAY = datetime.timedelta(days=1)


def new_authority() -> CertificateAuthority:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"chio-sandbox run {os.urandom(4).hex()}")])
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    built = (
        _started(name, name, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    return CertificateAuthority(built.sign(key, hashes.SHA256()).public_bytes(_PEM).decode(), _pem(key))


def server_context(authority: CertificateAuthority, host: str) -> ssl.SSLContext:
    issuer = x509.load_pem_x509_certificate(authority.certificate.encode())
    issuer_key = serialization.load_pem_private_key(authority.key.encode(), None)
    assert isinstance(issuer_key, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    hosts = network.LOCALHOST if host in network.LOCALHOST else (host,)
    names = [x509.IPAddress(ipaddress.ip_address(h)) if network.is_address(h) else x509.DNSName(h) for h in hosts]
    leaf = (
        _started(x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "chio-sandbox")]), issuer.subject, key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with descriptors.holding("leaf", leaf.public_bytes(_PEM) + _pem(key).encode()) as file:
        context.load_cert_chain(files.by_descriptor(file))  # Python loads a key only by a path
    return context


def _started(subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _DAY)
        .not_valid_after(now + 365 * _DAY)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
