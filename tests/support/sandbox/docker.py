"""Docker and the CNI plugins, unpacked from Debian's packages and never installed, and the images that tasks run."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path
from urllib.parse import urlencode

from reconciler.sandbox import binaries
from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox.api import Api

BUSYBOX = "/bin/busybox"
SOCKET = "/run/docker.sock"
# Nomad always pulls the tag `latest`.
IMAGE = "busybox:sandbox"
PAUSE_IMAGE = "pause:sandbox"

_PACKAGES = (
    *("docker.io", "containerd", "runc", "tini", "containernetworking-plugins", "busybox-static"),
    *("iptables", "libip4tc2", "libip6tc2", "libxtables12", "libnetfilter-conntrack3", "libnfnetlink0"),
)


def programs() -> Path:
    """A folder to lay over `/usr`."""
    return binaries.cached("docker", _unpack) / "usr"


def _unpack(prefix: Path) -> None:
    downloads = prefix / "downloads"
    downloads.mkdir(parents=True)
    try:
        subprocess.run(["apt-get", "download", *_PACKAGES], cwd=downloads, capture_output=True, text=True, check=True)
        for package in downloads.iterdir():
            subprocess.run(["dpkg", "-x", package, prefix], capture_output=True, text=True, check=True)
    except subprocess.CalledProcessError as error:
        raise SandboxError(f"cannot fetch Docker's packages: {error.stderr.strip()}; run `apt-get update`") from error
    shutil.rmtree(downloads)
    if (busybox := prefix / "bin" / "busybox").exists():
        busybox.rename(prefix / "usr" / "bin" / "busybox")
    for name in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            (prefix / "usr" / "sbin" / f"{name}{suffix}").symlink_to("xtables-legacy-multi")


def import_images(api: Api) -> None:
    """Both images contain only busybox. They are built here because no registry is reachable."""
    present = {tag for image in api.get("/images/json") for tag in image["RepoTags"] or ()}
    for name in {IMAGE, PAUSE_IMAGE} - present:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(programs() / "bin" / "busybox", BUSYBOX.lstrip("/"))
        query = {"fromSrc": "-", "repo": name, "changes": f'CMD ["{BUSYBOX}", "sleep", "9999999"]'}
        api.request("POST", f"/images/create?{urlencode(query)}", archive.getvalue())
