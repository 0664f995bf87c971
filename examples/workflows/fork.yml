# A maintainer approves one commit of a pull request, a fork's too, by starting this:
#   gh workflow run fork.yml -f pull-request=123 -f commit=FULL_SHA
# The result shows on the pull request, as a status of that commit and as a comment.
name: GPU tests of an approved commit
run-name: "GPU tests of #${{ inputs.pull-request }} at ${{ inputs.commit }}"

on:
  workflow_dispatch:
    inputs:
      pull-request:
        description: The pull request's number
        required: true
      commit:
        description: The full SHA of its latest commit, which you have read
        required: true

permissions:
  contents: read
  pull-requests: write
  statuses: write

jobs:
  gpu:
    # Not a self-hosted runner, whose files and logins are worth more than one job's.
    runs-on: ubuntu-latest
    timeout-minutes: 40
    # Keep the key in this environment, for an account of its own with little credit.
    # Required reviewers on it add a second person's approval.
    environment: gpu-forks
    concurrency:
      group: gpu-fork-${{ inputs.pull-request }}
      cancel-in-progress: true
    steps:
      - name: Take only a full SHA, since a branch can change after it was read
        shell: bash
        env:
          COMMIT: ${{ inputs.commit }}
        run: |
          if [[ ! $COMMIT =~ ^[0-9a-f]{40}$ ]]; then
            echo "::error::commit must be the 40 characters of a SHA."
            exit 1
          fi
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.commit }}
          persist-credentials: false
      # Add no step that runs or installs anything of the checkout.
      - uses: OWNER/pytest-remotegpu@COMMIT
        with:
          api-key: ${{ secrets.VAST_API_KEY }}
          trusted: false
          pull-request: ${{ inputs.pull-request }}
          budget: 1
          timeout: 30m
          comment: true
