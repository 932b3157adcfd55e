name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # As root, because some tests drop rights or make namespaces.
      - name: Lint, the simulation, the tests and a short tier on real vLLM
        run: sudo --preserve-env env "PATH=$PATH" .ci/run
