# GPU tests on each pull request that has the label `gpu`.
name: GPU tests

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled]

permissions:
  contents: read
  pull-requests: write

jobs:
  gpu:
    # Any new label runs it again. Skipping it then would hide a failure, as a skip counts as a pass.
    if: contains(github.event.pull_request.labels.*.name, 'gpu')
    runs-on: ubuntu-latest
    timeout-minutes: 40
    concurrency:
      group: gpu-${{ github.event.pull_request.number }}
      cancel-in-progress: true
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - uses: OWNER/pytest-remotegpu@COMMIT
        with:
          api-key: ${{ secrets.VAST_API_KEY }}
          budget: 1
          timeout: 30m
          comment: true
