# GPU tests once for each merge, forks' too. Make `gpu` a required check.
name: GPU tests before merging

on:
  # A required check must report here too, or nothing could join the queue. It is skipped.
  pull_request:
  merge_group:

permissions:
  contents: read
  # To see whether the queue holds a fork's pull request.
  pull-requests: read

jobs:
  gpu:
    if: github.event_name == 'merge_group'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - uses: OWNER/pytest-remotegpu@COMMIT
        with:
          api-key: ${{ secrets.VAST_API_KEY }}
          args: -x
          budget: 1
          timeout: 30m
