# The suite on three GPU models, compared with the last run that had no regressions.
name: Nightly GPU tests

on:
  schedule:
    # Runs at minute 0 are the likeliest to be dropped.
    - cron: "23 2 * * *"
  workflow_dispatch:
    inputs:
      accept-regressions:
        description: Make this run the baseline, whatever has regressed
        type: boolean
        default: false

permissions:
  contents: read
  # To download the baseline's copy, if the cache has evicted it.
  actions: read

# One at a time, so that each run starts from the baseline of the one before.
concurrency: nightly-gpu

jobs:
  gpu:
    runs-on: ubuntu-latest
    timeout-minutes: 70
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - uses: OWNER/pytest-remotegpu@COMMIT
        with:
          api-key: ${{ secrets.VAST_API_KEY }}
          matrix: RTX 3090,RTX 4090,A100
          max-price: 1.50
          budget: 5
          timeout: 1h
          baseline: auto
          # After new failures, name the commit that brought them, within the same budget.
          bisect: true
          accept-regressions: ${{ inputs.accept-regressions }}
