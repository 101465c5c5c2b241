"""Describes this host as a Nomad node, for `${node.*}`, `${attr.*}` and the address of its ports."""

import platform
import uuid

from reconciler.clients.consul_self import ConsulAgent
from reconciler.model.allocation import NomadNode

ADDRESS = "unique.network.ip-address"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def stable_id(*names: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, "/".join(["consul-reconciler", *names])))


def host_node(agent: ConsulAgent | None = None) -> NomadNode:
    """Without an agent, the host has its own name and the loopback address."""
    name, datacenter = (agent.config.node_name, agent.config.datacenter) if agent else (platform.node(), "dc1")
    attributes = {
        ADDRESS: agent.member.addr if agent else "127.0.0.1",
        "unique.hostname": platform.node(),
        "unique.consul.name": name,
        "consul.datacenter": datacenter,
        "kernel.name": "linux",
        "cpu.arch": _ARCHITECTURES.get(platform.machine(), platform.machine()),
    }
    return NomadNode(id=stable_id(name), name=name, datacenter=datacenter, node_pool="default", attributes=attributes)
