name: Slow tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.torch }} torch
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # .ci/slow has the versions.
        torch: [oldest, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # In one process, since the largest tests need most of the runner's memory.
      - run: .ci/slow ${{ matrix.torch }}
        env:
          UV_TORCH_BACKEND: cpu
