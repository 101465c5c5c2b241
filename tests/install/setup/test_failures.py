"""`setup` when answers are lost, steps fail, or other hosts run it too."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

from tests.install.setup.shell import ETC, Shell, made_by_setup
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond
from tests.support.systemd import CONFIG, Machine, needs_systemd

pytestmark = [needs_systemd, pytest.mark.full]
CREATE_TOKEN = r"^(PUT|POST) /v1/acl/token(\?|$)"


@pytest.fixture
def proxies(box):
    with Proxy(box.host.consul) as consul, Proxy(box.host.nomad) as nomad:
        yield consul, nomad


def through(proxies, shell):
    shell.machine.write(CONFIG, f'consul.address = "{proxies[0].url}"\nnomad = {{ addresses = "{proxies[1].url}" }}\n')
    return shell


def lose_the_answer(request, forward):
    forward()
    raise ConnectionAbortedError


def send_twice(request, forward):
    forward()
    return forward()


@pytest.mark.parametrize("fault", [lose_the_answer, send_twice])
def test_a_write_that_is_repeated_or_never_answered_makes_one_token(shell, box, proxies, fault):
    for proxy in proxies:
        proxy.on(r"^(PUT|POST) /v1/acl/", fault)
    through(proxies, shell).setup("--yes")
    assert [[token["AccessorID"] for token in tokens] for tokens in made_by_setup(box)] == [
        [shell.token(source)["AccessorID"]] for source in ("consul", "nomad")
    ]


def test_runs_that_fail_after_each_token_is_made_and_at_the_end_are_finished_by_the_next(shell, machine, box, proxies):
    def then_go_down(proxy):
        def rule(request, forward):
            forward()
            proxy.on("", respond(500, "No cluster leader"))
            raise ConnectionAbortedError

        return rule

    through(proxies, shell)
    for proxy, made in zip(proxies, ([1, 0], [1, 1]), strict=True):
        proxy.on(CREATE_TOKEN, then_go_down(proxy))
        failed = shell.setup("--yes", check=False)
        assert failed.returncode == 1 and "run the command again" in failed.stderr
        assert list(map(len, made_by_setup(box))) == made
        proxy.clear()
    machine.write(broken := "/opt/consul-reconciler/bin/systemctl", "#!/bin/sh\nexit 1\n", 0o755)
    assert "could not run systemctl daemon-reload" in shell.setup("--yes", check=False).stderr
    machine.run("rm", broken)

    assert shell.setup("--yes").stdout.startswith("Setup will:\n  run systemctl daemon-reload\nDone.")
    assert list(map(len, made_by_setup(box))) == [1, 1]
    assert [proxy.count(r"^POST /v1/acl/token(\?|$)") for proxy in proxies] == [0, 1]
    assert sorted(path.name for path in machine.path(ETC).glob("*.old*")) == ["config.toml.old1"]


def test_hosts_of_one_name_that_create_the_policies_at_once_get_a_token_each(
    shell, box, proxies, tmp_path, certificates
):
    together = Barrier(3, timeout=120)

    def wait_for_all(request, forward):
        together.wait()
        return forward()

    for proxy in proxies:
        proxy.on(r"^(PUT|POST) /v1/acl/policy", wait_for_all)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        shells = [shell, *(Shell(stack.enter_context(Machine(tmp_path / name)), box, certificates) for name in "bc")]
        list(pool.map(lambda one: through(proxies, one).setup("--yes"), shells))
        for source in ("consul", "nomad"):
            assert len({one.token(source)["AccessorID"] for one in shells}) == 3
    assert list(map(len, made_by_setup(box))) == [3, 3]


def test_a_policy_that_somebody_changed_stays(shell, box):
    rules = policy("consul-node") + 'service "billing" { policy = "read" }\n'
    made = box.consul.api.put("/v1/acl/policy", {"Name": "consul-reconciler-node", "Rules": rules})
    assert "consul-reconciler-node differs" in shell.setup("--yes").stderr
    assert box.consul.api.get(f"/v1/acl/policy/{made['ID']}") == made


def test_a_second_setup_on_the_same_host_is_refused(shell, box):
    refused = shell.setup("--yes", check=False, before=("flock", "/run/consul-reconciler-setup.lock"))
    assert refused.returncode == 1 and "another setup is running" in refused.stderr
    assert made_by_setup(box) == [[], []]


@pytest.mark.parametrize("moment", ["before", r"^POST /v1/acl/policy/", r"^POST /v1/acl/token/"])
def test_a_token_that_is_rotated_while_setup_adds_a_policy_stays_in_the_file(shell, machine, box, proxies, moment):
    through(proxies, shell).setup("--yes")
    old = shell.token("nomad")
    # The second is for the next rotation, so the one in the file is neither the oldest nor the newest.
    fields = {key: old[key] for key in ("Name", "Type", "Policies")}
    new, _ = (box.nomad.api.put("/v1/acl/token", fields) for _ in range(2))

    def rotate(request=None, forward=lambda: None):
        machine.write(f"{ETC}/nomad.token", new["SecretID"], 0o640)
        proxies[1].clear()
        return forward()

    if moment == "before":
        rotate()
    else:
        proxies[1].on(moment, rotate)
    done = shell.setup("--yes", "--drain", check=False)
    if moment == r"^POST /v1/acl/token/":
        assert done.returncode == 1 and "has changed since setup read it" in done.stderr
        done = shell.setup("--yes", "--drain")
    assert done.returncode == 0 and shell.token("nomad")["AccessorID"] == new["AccessorID"]
    assert "consul-reconciler-drain" in shell.policies("nomad") and len(made_by_setup(box)[1]) == 3
