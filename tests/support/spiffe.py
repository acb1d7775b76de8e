"""A cluster's authority, which issues certificates with SPIFFE ids and no DNS name but localhost."""

from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CLUSTER = "cluster.test"
CONTROLD, GATEWAYD, NODE = (
    f"spiffe://{CLUSTER}/{path}" for path in ("service/controld", "service/gatewayd", "node/n1")
)
PEM, DAY = serialization.Encoding.PEM, 24 * 3600


class Issuer:
    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN=authority {x509.random_serial_number()}")
        self.pem = self._sign(self._name, self._key.public_key(), 2 * DAY, x509.BasicConstraints(True, None))

    def _sign(self, subject, public_key, seconds, extension):
        now = datetime.now(timezone.utc)
        period = now - timedelta(hours=2), now + timedelta(seconds=seconds)
        draft = x509.CertificateBuilder(self._name, subject, public_key, x509.random_serial_number(), *period)
        return draft.add_extension(extension, False).sign(self._key, hashes.SHA256()).public_bytes(PEM)

    def certify(self, public_key, *uris, seconds=DAY):
        names = x509.SubjectAlternativeName(
            [x509.DNSName("localhost"), *map(x509.UniformResourceIdentifier, uris)]
        )
        return self._sign(x509.Name.from_rfc4514_string("CN=holder"), public_key, seconds, names)

    def pair(self, *uris, seconds=DAY):
        """A new key and its certificate."""
        key = ec.generate_private_key(ec.SECP256R1())
        pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return pem, self.certify(key.public_key(), *uris, seconds=seconds)
