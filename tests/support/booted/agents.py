"""The configuration of a host whose Consul is the only server, and whose Nomad is the only server and client."""

import json
from uuid import uuid4

from reconciler.sandbox import binaries
from tests.support.sandbox import docker

ADDRESS = "10.0.2.15"
_CONSUL, _NOMAD = "/etc/consul.d/tls", "/etc/nomad.d/tls"


def programs():
    return binaries.fetch("consul", binaries.CONSUL_VERSION), binaries.fetch("nomad", binaries.NOMAD_VERSION)


def operator_environment():
    """A shell in which both CLIs work, with new management tokens."""
    return {
        "CONSUL_HTTP_ADDR": "https://127.0.0.1:8501",
        "CONSUL_HTTP_TOKEN": str(uuid4()),
        "CONSUL_CACERT": f"{_CONSUL}/consul-agent-ca.pem",
        "CONSUL_CLIENT_CERT": f"{_CONSUL}/dc1-cli-consul-0.pem",
        "CONSUL_CLIENT_KEY": f"{_CONSUL}/dc1-cli-consul-0-key.pem",
        "NOMAD_ADDR": "https://127.0.0.1:4646",
        "NOMAD_TOKEN": str(uuid4()),
        "NOMAD_CACERT": f"{_NOMAD}/nomad-agent-ca.pem",
        "NOMAD_CLIENT_CERT": f"{_NOMAD}/global-cli-nomad.pem",
        "NOMAD_CLIENT_KEY": f"{_NOMAD}/global-cli-nomad-key.pem",
    }


def config_files(operator):
    return {
        "etc/consul.d/consul.json": json.dumps(_consul(operator)),
        "etc/nomad.d/nomad.json": json.dumps(_nomad(operator)),
    }


def _consul(operator):
    first = "initial_management" if binaries.version_of(programs()[0]) >= (1, 11) else "master"
    tokens = dict.fromkeys(("agent", first), operator["CONSUL_HTTP_TOKEN"])
    return {
        "node_name": "host",
        "data_dir": "/var/lib/consul",
        "server": True,
        "bootstrap_expect": 1,
        "bind_addr": ADDRESS,
        "retry_join": [ADDRESS],  # It reports ready to systemd only once it has joined.
        "disable_update_check": True,
        "ports": {"http": -1, "https": 8501, "dns": -1, "serf_wan": -1},
        "primary_datacenter": "dc1",
        "acl": {"enabled": True, "default_policy": "deny", "tokens": tokens},
        **dict.fromkeys(("verify_incoming", "verify_outgoing", "verify_server_hostname"), True),
        "ca_file": operator["CONSUL_CACERT"],
        "cert_file": f"{_CONSUL}/dc1-server-consul-0.pem",
        "key_file": f"{_CONSUL}/dc1-server-consul-0-key.pem",
    }


def _nomad(operator):
    client = {
        "enabled": True,
        "network_interface": "eth0",
        "cpu_total_compute": 10_000,
        "gc_disk_usage_threshold": 99,
        "cni_path": "/usr/lib/cni",
        "chroot_env": {docker.BUSYBOX: docker.BUSYBOX},
        # Without the first, a client asks the clouds' metadata addresses where it runs.
        "options": {
            "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean",
            "driver.allowlist": "docker,exec",
        },
    }
    tls = {
        **dict.fromkeys(("http", "rpc", "verify_server_hostname", "verify_https_client"), True),
        "ca_file": operator["NOMAD_CACERT"],
        "cert_file": f"{_NOMAD}/global-server-nomad.pem",
        "key_file": f"{_NOMAD}/global-server-nomad-key.pem",
    }
    consul = {
        "address": "127.0.0.1:8501",
        "ssl": True,
        "token": operator["CONSUL_HTTP_TOKEN"],
        "ca_file": operator["CONSUL_CACERT"],
        "cert_file": operator["CONSUL_CLIENT_CERT"],
        "key_file": operator["CONSUL_CLIENT_KEY"],
        "server_auto_join": False,
        "client_auto_join": False,
    }
    return {
        "name": "host",
        "data_dir": "/var/lib/nomad",
        "advertise": dict.fromkeys(("http", "rpc", "serf"), ADDRESS),
        "disable_update_check": True,
        "acl": {"enabled": True},
        "server": {"enabled": True, "bootstrap_expect": 1},
        "client": client,
        "tls": tls,
        "consul": consul,
        "plugin": [{"docker": [{"config": [{"infra_image": docker.PAUSE_IMAGE, "gc": [{"image": False}]}]}]}],
    }
