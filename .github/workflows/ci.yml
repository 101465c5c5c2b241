name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Consul and Nomad change while this repository does not.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  current-releases:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the current Consul and Nomad, and what the tests need
        shell: bash
        run: |
          curl -fsSL https://apt.releases.hashicorp.com/gpg | sudo gpg --dearmor -o /usr/share/keyrings/hashicorp.gpg
          echo "deb [signed-by=/usr/share/keyrings/hashicorp.gpg] https://apt.releases.hashicorp.com noble main" |
            sudo tee /etc/apt/sources.list.d/hashicorp.list
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends consul nomad debian-archive-keyring debootstrap haproxy nftables prometheus prometheus-alertmanager
          consul version
          nomad version
      # sudo drops CI=true. With it, the tests that need version 1 cgroups would fail here; without it they are skipped.
      - name: Test
        run: sudo env SANDBOX_CONSUL=/usr/bin/consul SANDBOX_NOMAD=/usr/bin/nomad make test PYTHON="$(command -v python)"

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y binutils debian-archive-keyring debootstrap rpm
      - run: make packages
      - run: sudo env CI=true SANDBOX_PACKAGES=dist .venv/bin/pytest tests/packaging/test_packages.py
      - uses: actions/upload-artifact@v6
        with:
          name: packages
          path: dist/
          if-no-files-found: error
