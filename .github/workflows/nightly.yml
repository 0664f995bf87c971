# On real GPUs: the selftest of each provider whose key is among the repository's secrets, and
# examples/ if that includes VAST_API_KEY.
name: Nightly

on:
  schedule:
    - cron: "41 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  selftest:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    strategy:
      fail-fast: false
      matrix:
        include:
          - { provider: vast, key: VAST_API_KEY }
          - { provider: runpod, key: RUNPOD_API_KEY }
          - { provider: hf, key: HF_TOKEN }
    env:
      HAS_KEY: ${{ secrets[matrix.key] != '' }}
      KEY_NAME: ${{ matrix.key }}
      REMOTE_GPU_PROVIDER: ${{ matrix.provider }}
      REMOTE_GPU_LABEL: selftest ${{ github.run_id }}
    steps:
      - if: env.HAS_KEY == 'true'
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install
        id: install
        if: env.HAS_KEY == 'true'
        run: |
          python3 -m venv .venv
          .venv/bin/pip install .
      - name: Selftest
        if: env.HAS_KEY == 'true'
        env:
          KEY: ${{ secrets[matrix.key] }}
        # With exec, the signal of a cancelled job reaches the selftest.
        run: |
          export "$KEY_NAME=$KEY"
          exec .venv/bin/remotegpu selftest
      - name: Destroy what is left
        if: always() && steps.install.outcome == 'success'
        env:
          KEY: ${{ secrets[matrix.key] }}
        run: |
          export "$KEY_NAME=$KEY"
          exec .venv/bin/remotegpu reap --label="$REMOTE_GPU_LABEL"
      - if: always() && steps.install.outcome == 'success'
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: selftest-${{ matrix.provider }}
          path: remotegpu-selftest.json

  examples:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./
        with:
          api-key: ${{ secrets.VAST_API_KEY }}
          if-no-key: skip
          working-directory: examples
          shards: 1
