"""Certificates, made with openssl."""

from .system import sh

NEW_KEY = "openssl req -x509 -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


class Authority:
    def __init__(self, home):
        home.mkdir(parents=True)
        self.home, self.certificate = home, home / "ca.pem"
        sh(f"cd {home}; {NEW_KEY} -subj /CN={home.name} -keyout ca.key -out ca.pem")

    def issue(self, name, alternative_names):
        """Returns the certificate's file and the key's."""
        sh(
            f"cd {self.home}; {NEW_KEY} -subj /CN={name} -CA ca.pem -CAkey ca.key -keyout {name}.key -out {name}.pem"
            f" -addext basicConstraints=CA:FALSE -addext subjectAltName={alternative_names}"
        )
        return self.home / f"{name}.pem", self.home / f"{name}.key"
