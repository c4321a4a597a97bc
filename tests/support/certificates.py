"""Throwaway certificates for tests of TLS, as PEM files."""

from pathlib import Path

import trustme


class Certificates:
    """An authority in `ca`, and its certificate for loopback in `certificate` and `key`. All paths are strings."""

    def __init__(self, folder):
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._authority = trustme.CA()
        self.ca = self._write("ca.pem", self._authority.cert_pem)
        self.certificate, self.key = self.server("localhost", "127.0.0.1", "::1")

    def server(self, *hosts):
        """The certificate and the key of a server with those names."""
        return self._save(f"server-{hosts[0]}", self._authority.issue_cert(*hosts))

    def client(self, user):
        """The certificate and the key of a client whose common name is `user`."""
        return self._save(f"client-{user}", self._authority.issue_cert("client.invalid", common_name=user))

    def _save(self, stem, issued):
        return self._write(f"{stem}.pem", issued.cert_chain_pems[0]), self._write(f"{stem}.key", issued.private_key_pem)

    def _write(self, name, pem):
        pem.write_to_path(self._folder / name)
        return str(self._folder / name)
