"""Lets one Nomad region's services and tasks log in to Consul, with what `nomad setup consul` creates."""

from functools import cached_property

from reconciler.sandbox.agent import AclToken, Json
from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox.consul import ConsulCluster
from tests.support.sandbox.jobs import SECOND, group, job, task
from tests.support.sandbox.nomad import NomadCluster

# Nomad's agents then need no right to keys or to ACLs.
AGENT_POLICY = """
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
"""
TASK_POLICY = """
service_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
key_prefix "" { policy = "read" }
"""
TASK_ROLE = "nomad-default-tasks"

_AUDIENCE = ["consul.io"]
_CLAIMS = ("nomad_namespace", "nomad_job_id", "nomad_task", "nomad_service")
_BINDINGS = (
    {"BindType": "service", "BindName": "${value.nomad_service}", "Selector": '"nomad_service" in value'},
    {
        "BindType": "role",
        "BindName": "nomad-${value.nomad_namespace}-tasks",
        "Selector": '"nomad_service" not in value',
    },
)


class TooOldError(SandboxError):
    pass


class WorkloadIdentity:
    def __init__(self, consul: ConsulCluster, region: NomadCluster) -> None:
        if consul.version < (1, 8) or region.version < (1, 7):
            raise TooOldError("workload identity needs Consul 1.8 and Nomad 1.7, or later ones")
        self._consul, self._region = consul, region
        self.auth_method = f"{region.name}-workloads"

    @property
    def agent_config(self) -> Json:
        identity = {"aud": _AUDIENCE, "ttl": "1h"}
        methods = dict.fromkeys(("service_auth_method", "task_auth_method"), self.auth_method)
        return {"consul": {"service_identity": identity, "task_identity": identity, **methods}}

    def set_up(self) -> None:
        """Both servers must be up, because Consul fetches Nomad's keys at once."""
        api = self._consul.api
        if any(method["Name"] == self.auth_method for method in api.get("/v1/acl/auth-methods")):
            return
        config = {
            "JWKSURL": f"{self._region.server.url}/.well-known/jwks.json",
            "JWTSupportedAlgs": ["RS256"],
            "BoundAudiences": _AUDIENCE,
            "ClaimMappings": {claim: claim for claim in _CLAIMS},
        }
        if tls := self._region.shared.tls:
            config["JWKSCACert"] = tls.ca_file.read_text()
        api.put("/v1/acl/auth-method", {"Name": self.auth_method, "Type": "jwt", "Config": config})
        for binding in _BINDINGS:
            api.put("/v1/acl/binding-rule", {"AuthMethod": self.auth_method, **binding})
        if not any(role["Name"] == TASK_ROLE for role in api.get("/v1/acl/roles")):
            policy = api.put("/v1/acl/policy", {"Name": "policy-nomad-tasks", "Rules": TASK_POLICY})
            api.put("/v1/acl/role", {"Name": TASK_ROLE, "Policies": [{"ID": policy["ID"]}]})

    def tokens(self) -> dict[str, Json]:
        """The tokens of this region's logins, by accessor."""
        listed = self._consul.api.get("/v1/acl/tokens", authmethod=self.auth_method)
        return {token["AccessorID"]: token for token in listed or ()}

    def login(self, **meta: str) -> AclToken:
        """Log in as a task. From 2.0.5 Nomad adds `node_id`. The first call runs a job, so it needs a client."""
        body = {"AuthMethod": self.auth_method, "BearerToken": self._jwt}
        token = self._consul.api.using(None).post(
            "/v1/acl/login", body | {"Meta": meta | {"requested_by": "nomad_task_web"}}
        )
        return AclToken(token["AccessorID"], token["SecretID"], "")

    @cached_property
    def _jwt(self) -> str:
        path = self._region.shared.folder / f"{self.auth_method}.jwt"
        identity = {"Name": "login", "Audience": _AUDIENCE, "Env": True, "TTL": 3600 * SECOND}
        writer = task("web", command=["/bin/sh", "-c", f"printenv NOMAD_TOKEN_login >{path}"], Identities=[identity])
        self._region.submit(batch := job("login", group(tasks=[writer], ports=()), Type="batch"))
        self._region.wait_for(batch, "complete")
        return path.read_text().strip()
