name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          # mypy's verdict depends on torch's own annotations, so the linters run on one release.
          - { python: "3.11", torch: "torch==2.13.0", command: .ci/run }
          - { python: "3.10", torch: "torch==2.0.1 numpy<2", command: ./run test }
          - { python: "3.12", torch: "torch==2.14.1", command: ./run test }
          - { python: "3.13", torch: "torch==2.16.0", command: ./run test }
          - { python: "3.14", torch: "torch==2.16.0", command: ./run test }
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Install the programs that some tests need
        run: sudo apt-get update && sudo apt-get install --yes graphviz zstd
      - run: ${{ matrix.command }}
