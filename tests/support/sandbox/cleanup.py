"""The script of the clean-up process. It does what the demo's does, and also removes the machines' cgroups."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python runs this in isolated mode, without the checkout on its path.
    sys.path.insert(0, str(Path(__file__).parents[3]))
    from reconciler.sandbox import processes
    from tests.support.sandbox import cgroups

    folder = Path(sys.argv[1])
    processes.wait_for_owner()
    processes.cut_power(folder)
    for listed in folder.glob(f"machine-*/{cgroups.CGROUP_LIST}"):
        cgroups.remove(listed.parent)
    processes.remove_folder(folder)
