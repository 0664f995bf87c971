"""Vast's two keys: one signs the workers' certificates, and one the router's grants."""

import base64
import datetime
import functools
import ipaddress
import json

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from tests.simulators.relay import LOOPBACK

PEM = serialization.Encoding.PEM


@functools.cache
def _router_key():
    return rsa.generate_private_key(65537, 2048)


def router_public_key():
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return _router_key().public_key().public_bytes(PEM, form).decode()


def sign_url(url):
    message = json.dumps({"url": url}, indent=4, sort_keys=True).encode()
    return base64.b64encode(
        _router_key().sign(message, padding.PKCS1v15(), hashes.SHA256())
    ).decode()


class Authority:
    """Like Vast's, its root lacks the key usage that strict checks ask for."""

    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=simulated root")
        self.root = self._issue(self._name, self._key.public_key(), x509.BasicConstraints(True, 0))

    def _issue(self, subject, public_key, extension):
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            self._name, subject, public_key, serial, now - day, now + day
        )
        signed = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(PEM).decode()

    def _for_address(self, public_key, address):
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        return self._issue(x509.Name.from_rfc4514_string("CN=worker"), public_key, names)

    def sign_request(self, text):
        return self._for_address(x509.load_pem_x509_csr(text.encode()).public_key(), LOOPBACK)

    def key_and_certificate(self, address=LOOPBACK):
        key = ec.generate_private_key(ec.SECP256R1())
        private = key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return private.decode() + self._for_address(key.public_key(), address)
