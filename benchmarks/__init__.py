"""Speed and memory. `make bench` prints every figure, and docs/performance.md has those that an operator sizes by.

Each file begins with its method. A baseline comes from the same run, so trust the ratios more than the times. It is
Nomad or Consul alone, a bare loop that is told what to remove, or the bare reads with their answers thrown away.

The servers are always real. A simulated host has no agents: it registers over Nomad's RPC port, is given real
allocations, and reports them running and complete. It sends no heartbeats and is not in Consul's gossip, and its
entries have no checks.
"""
