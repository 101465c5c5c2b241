"""Every block and attribute that a job file may have, under its name in HCL."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from reconciler.jobs.files.parse.values import (
    Converter,
    anything,
    as_written,
    duration,
    file_mode,
    flag,
    mapping,
    number,
    one_of,
    signal_name,
    text,
    texts,
    verbatim,
)


@dataclass(frozen=True, slots=True)
class BlockSchema:
    fields: Mapping[str, "Converter[Any] | BlockSchema"]
    labelled: bool = False
    many: bool = False
    no_effect: str = ""  # Space-separated names that matter only to a scheduler.
    refused: Mapping[str, str] = field(default_factory=dict)  # Maps a name to the reason and the fix.


_PORT_NUMBER = number(1, 65535)
_TEXT_MAP = mapping(text)
_ADDRESS_MODE = one_of("auto", "host", why="; remove it, and give a container's own address as the service's `address`")
_IN_CONSUL = "set it in a Consul configuration entry instead"

_CHECK_RESTART = BlockSchema({"limit": number(), "grace": duration, "ignore_warnings": flag})
_CHECK = BlockSchema(
    {
        "type": one_of("http", "tcp", "grpc", "script"),
        "protocol": one_of("http", "https"),
        "initial_status": one_of("passing", "warning", "critical"),
        **dict.fromkeys(["name", "command", "path", "port", "method", "task", "notes"], text),
        "body": verbatim,
        **dict.fromkeys(["grpc_service", "tls_server_name"], text),
        **dict.fromkeys(["grpc_use_tls", "tls_skip_verify"], flag),
        **dict.fromkeys(["success_before_passing", "failures_before_warning", "failures_before_critical"], number()),
        "args": texts,
        "interval": duration,
        "timeout": duration,
        "header": mapping(texts),
        "address_mode": _ADDRESS_MODE,
        "check_restart": _CHECK_RESTART,
    },
    many=True,
    no_effect="on_update expose",
)
_UPSTREAMS = BlockSchema(
    {
        **dict.fromkeys(["destination_name", "destination_peer", "local_bind_address", "datacenter"], text),
        "local_bind_port": _PORT_NUMBER,
        "config": mapping(anything),
        "mesh_gateway": BlockSchema({"mode": one_of("local", "remote", "none")}),
    },
    many=True,
)
_PROXY = BlockSchema(
    {
        "local_service_address": text,
        "local_service_port": _PORT_NUMBER,
        "upstreams": _UPSTREAMS,
        "config": mapping(anything),
    },
    refused={"expose": _IN_CONSUL, "transparent_proxy": "it needs Nomad's bridge network; declare `upstreams`"},
)
_CONNECT = BlockSchema(
    {
        "native": flag,
        "sidecar_service": BlockSchema(
            {"port": text, "tags": texts, "meta": _TEXT_MAP, "proxy": _PROXY, "disable_default_tcp_check": flag}
        ),
    },
    no_effect="sidecar_task",
    refused={"gateway": "register a gateway with `consul connect envoy -register`"},
)
_SERVICE = BlockSchema(
    {
        **dict.fromkeys(["name", "port", "address", "task"], text),
        "tags": texts,
        "meta": _TEXT_MAP,
        "tagged_addresses": _TEXT_MAP,
        "enable_tag_override": flag,
        "address_mode": _ADDRESS_MODE,
        "provider": one_of("consul", why="; only Nomad can write to its own registry"),
        "cluster": one_of("default"),
        "weights": BlockSchema({"passing": number(1, 65535), "warning": number(0, 65535)}),
        "check": _CHECK,
        "check_restart": _CHECK_RESTART,
        "connect": _CONNECT,
    },
    many=True,
    no_effect="canary_tags canary_meta on_update identity",
)
_TEMPLATE = BlockSchema(
    {
        **dict.fromkeys(["source", "source_key", "destination", "left_delimiter", "right_delimiter"], text),
        "data": verbatim,
        "source_variable": BlockSchema({"path": text, "item": text}),
        "perms": file_mode,
        "uid": number(-1, 2**32 - 2),
        "gid": number(-1, 2**32 - 2),
        "wait": BlockSchema({"min": duration, "max": duration}),
        "splay": duration,
        "error_on_missing_key": flag,
        "change_mode": one_of("noop", "signal", "restart", "script"),
        "change_signal": signal_name,
        "change_script": BlockSchema({"command": text, "args": texts, "timeout": duration, "fail_on_error": flag}),
        "validate": texts,
        "env": flag,
        "once": flag,
    },
    many=True,
    no_effect="vault_grace",
)
_RESTART = BlockSchema(
    {"attempts": number(), "interval": duration, "delay": duration}, no_effect="mode render_templates"
)
_TASK = BlockSchema(
    {
        "driver": one_of("systemd", "command", "nomad", why="; no task is started here, so say how to reach it"),
        "config": BlockSchema(
            {
                **dict.fromkeys(["unit", "job", "group", "task", "namespace"], text),
                **dict.fromkeys(["running", "exec", "signal", "restart"], texts),
            }
        ),
        "user": as_written,
        "env": _TEXT_MAP,
        "meta": _TEXT_MAP,
        "service": _SERVICE,
        "template": _TEMPLATE,
        "restart": _RESTART,
    },
    labelled=True,
    many=True,
    no_effect="action affinity artifact constraint consul csi_plugin dispatch_payload identity kill_signal "
    "kill_timeout kind leader lifecycle logs resources scaling schedule secret shutdown_delay vault volume_mount",
)
_PORT = BlockSchema(
    {
        "static": _PORT_NUMBER,
        "to": number(-1, 65535),
    },
    labelled=True,
    many=True,
    no_effect="host_network ignore_collision",
)
_GROUP = BlockSchema(
    {
        "network": BlockSchema({"port": _PORT}, no_effect="mode hostname dns mbits cni"),
        "meta": _TEXT_MAP,
        "service": _SERVICE,
        "task": _TASK,
        "restart": _RESTART,
    },
    labelled=True,
    many=True,
    no_effect="affinity constraint consul count disconnect ephemeral_disk max_client_disconnect max_run_duration "
    "migrate prevent_reschedule_on_lost reschedule scaling shutdown_delay spread stop_after_client_disconnect update "
    "vault volume",
)
_JOB = BlockSchema(
    {
        **dict.fromkeys(["id", "name", "namespace", "region"], text),
        "meta": _TEXT_MAP,
        "group": _GROUP,
        "task": _TASK,
    },
    labelled=True,
    no_effect="affinity all_at_once constraint datacenters migrate multiregion node_pool parameterized periodic "
    "priority reschedule spread type ui update vault",
)
FILE = BlockSchema(
    {"job": _JOB}, refused=dict.fromkeys(["variable", "variables", "locals"], "write it as a block, in HCL")
)

# In the JSON of Nomad's API a name is its HCL name in CamelCase, perhaps in the plural, or else one of these.
API_NAMES = {
    "affinities": "affinity",
    "destpath": "destination",
    "dynamicports": "port",
    "embeddedtmpl": "data",
    "envvars": "env",
    "errmissingkey": "error_on_missing_key",
    "identities": "identity",
    "leftdelim": "left_delimiter",
    "logconfig": "logs",
    "parameterizedjob": "parameterized",
    "portlabel": "port",
    "reschedulepolicy": "reschedule",
    "reservedports": "port",
    "restartpolicy": "restart",
    "rightdelim": "right_delimiter",
    "scalingpolicies": "scaling",
    "sourcepath": "source",
    "taskgroups": "group",
    "taskname": "task",
    "value": "static",
}
_INDEXES = ("createindex", "jobmodifyindex", "modifyindex")
# What Nomad's servers add to a job that they store.
API_SERVER_FIELDS = {*_INDEXES, "nomadtokenid", "stable", "status", "submittime", "version"}
# For these, zero is a real value. For any other field, zero is how Go writes "not set".
API_ZEROS = {"attempts", "count", "delay", "gid", "grace", "max", "min", "sidecar_service", "splay", "uid"}
