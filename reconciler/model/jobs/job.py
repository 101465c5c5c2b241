"""A job in the shape of Nomad's API. Job files are translated into it. Durations are nanoseconds, as in the API."""

from typing import Annotated, Any

from pydantic import Field

from reconciler.model.entry import SIDECAR_SUFFIX
from reconciler.model.payload import Map, Payload, Slice

MAX_META_PAIRS, MAX_META_VALUE = 64, 512  # Consul's limits for a service's Meta. A value's is in bytes.


class CheckRestart(Payload):
    limit: int = 0
    grace: int = 0
    ignore_warnings: bool = False


class Check(Payload):
    name: str = ""
    type: str = ""
    command: str = ""
    args: Slice[str] = ()
    path: str = ""
    protocol: str = ""
    port_label: str = ""
    interval: int = 0
    timeout: int = 0
    initial_status: str = ""
    method: str = ""
    header: Map[Slice[str]] = Field(default_factory=dict)
    body: str = ""
    task_name: str = ""
    grpc_service: str = ""
    grpc_use_tls: bool = False
    tls_server_name: str = ""
    tls_skip_verify: bool = False
    notes: str = ""
    success_before_passing: int = 0
    failures_before_warning: int = 0
    failures_before_critical: int = 0
    check_restart: CheckRestart | None = None
    on_update: str = ""


class MeshGateway(Payload):
    mode: str = ""


class Upstream(Payload):
    destination_name: str
    destination_peer: str = ""
    local_bind_port: int = 0
    local_bind_address: str = ""
    datacenter: str = ""
    mesh_gateway: MeshGateway | None = None
    config: Map[Any] = Field(default_factory=dict)


class Proxy(Payload):
    local_service_address: str = ""
    local_service_port: int = 0
    upstreams: Slice[Upstream] = ()
    config: Map[Any] = Field(default_factory=dict)


class SidecarService(Payload):
    port: str = ""
    tags: Slice[str] = ()
    meta: Map[str] = Field(default_factory=dict)
    proxy: Proxy | None = None
    disable_default_tcp_check: bool = False


class Connect(Payload):
    native: bool = False
    sidecar_service: SidecarService | None = None


class Weights(Payload):
    passing: int = 1
    warning: int = 1


class Identity(Payload):
    name: str = ""


class Service(Payload):
    name: str
    provider: str = ""
    cluster: str = ""
    task_name: str = ""
    port_label: str = ""
    address: str = ""
    address_mode: str = ""
    tags: Slice[str] = ()
    canary_tags: Slice[str] = ()
    meta: Map[str] = Field(default_factory=dict)
    canary_meta: Map[str] = Field(default_factory=dict)
    tagged_addresses: Map[str] = Field(default_factory=dict)
    enable_tag_override: bool = False
    weights: Weights | None = None
    checks: Slice[Check] = ()
    connect: Connect | None = None
    identity: Identity | None = None  # If set, it is registered with a token from a workload identity login.

    def names(self, entry_id: str) -> dict[str, str]:
        """Service names by entry ID: its own, and that of the sidecar which Consul adds."""
        sidecar = self.connect and self.connect.sidecar_service
        return {entry_id + end: self.name + end for end in (["", SIDECAR_SUFFIX] if sidecar else [""])}


class RestartPolicy(Payload):
    attempts: int = 2
    interval: int = 1_800_000_000_000
    delay: int = 15_000_000_000
    mode: str = "fail"


class Resources(Payload):
    cpu: int = 0
    memory_mb: int = 0


class TaskConfig(Payload):
    runtime: Annotated[Any, Field(alias="runtime")] = None
    cgroup_v1_override: Annotated[Any, Field(alias="cgroup_v1_override")] = None
    cgroup_v2_override: Annotated[Any, Field(alias="cgroup_v2_override")] = None


class TaskTemplate(Payload):
    envvars: bool = False


class ConsulBlock(Payload):
    namespace: str = ""


class Lifecycle(Payload):
    hook: str = ""
    sidecar: bool = False


class Task(Payload):
    name: str
    lifecycle: Lifecycle | None = None  # None for a main task.
    driver: str = ""
    config: TaskConfig | None = None
    env: Map[str] = Field(default_factory=dict)
    meta: Map[str] = Field(default_factory=dict)
    services: Slice[Service] = ()
    templates: Slice[TaskTemplate] = ()
    consul: ConsulBlock | None = None
    resources: Resources | None = None
    restart_policy: RestartPolicy | None = None


class TaskGroup(Payload):
    name: str
    meta: Map[str] = Field(default_factory=dict)
    services: Slice[Service] = ()
    tasks: Slice[Task] = ()
    consul: ConsulBlock | None = None
    restart_policy: RestartPolicy | None = None


class Job(Payload):
    id: str
    name: str
    parent_id: str = ""
    namespace: str = "default"
    region: str = "global"
    type: str = "service"
    meta: Map[str] = Field(default_factory=dict)
    task_groups: Slice[TaskGroup] = ()
