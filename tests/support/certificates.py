"""A throw-away certificate authority."""

import trustme

from tests.support.sandbox.api import Tls

NAMES = ("127.0.0.1", "localhost", "server.global.nomad", "client.global.nomad", "server.dc1.consul")


def make_tls(folder, *, mutual=True, names=NAMES, authority=None):
    folder.mkdir(parents=True, exist_ok=True)
    authority = authority or trustme.CA()
    leaf = authority.issue_cert(*names)
    tls = Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem", mutual)
    authority.cert_pem.write_to_path(tls.ca_file)
    leaf.cert_chain_pems[0].write_to_path(tls.cert_file)
    leaf.private_key_pem.write_to_path(tls.key_file)
    return tls
