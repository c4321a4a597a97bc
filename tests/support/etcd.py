"""Debian's etcd-server as a single member, with its files in a temporary folder."""

import json
import ssl
import urllib.request

from tests.support.processes import LOOPBACK, ServerProcess, free_port, require_tool


class Etcd(ServerProcess):
    """With `certificates` it speaks TLS, and wants a client certificate. `wrapper` can start it in a namespace."""

    def __init__(self, host=LOOPBACK, certificates=None, wrapper=()):
        port, peer_url = free_port(), f"http://{LOOPBACK}:{free_port()}"
        self.url = f"{'https' if certificates else 'http'}://{host}:{port}"
        self._tls, tls_flags = None, []
        if certificates:
            self._tls = ssl.create_default_context(cafile=certificates.ca)
            self._tls.load_cert_chain(certificates.certificate, certificates.key)
            tls_flags = ["--cert-file", certificates.certificate, "--key-file", certificates.key]
            tls_flags += ["--client-cert-auth", "--trusted-ca-file", certificates.ca]
        flags = ["--data-dir", "data", "--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        flags += ["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]
        flags += ["--initial-cluster", f"default={peer_url}"]
        super().__init__([*wrapper, require_tool("etcd", "etcd-server"), *flags, *tls_flags])

    def wait_until_ready(self):
        self.wait_for_log("ready to serve client requests")

    def post(self, method, **request):
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        with opener.open(f"{self.url}/v3/{method}", json.dumps(request).encode(), timeout=10) as response:
            return json.load(response)
