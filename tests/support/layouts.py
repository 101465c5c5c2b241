"""Runs one test on several layouts of the sandbox."""

import pytest

also_with_workload_identity = pytest.mark.parametrize(
    "new_sandbox",
    [
        pytest.param({}, id="agent_token"),
        pytest.param({"workload_identity": True}, id="workload_identity", marks=pytest.mark.full),
    ],
    indirect=True,
)
