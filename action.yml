name: pytest on remote GPUs
description: Rent GPUs, run a pytest suite on them, and leave nothing billing.
branding:
  icon: cpu
  color: green

inputs:
  api-key:
    description: The key of the chosen provider. Providers slurm, ssh and local need none.
  args:
    description: Arguments for pytest, quoted as for a shell. Nothing in them is expanded.
  working-directory:
    description: Where to run pytest.
    default: .
  junit:
    description: Where to put a copy of the JUnit file, relative to working-directory.
  comment:
    description: Keep a comment on the pull request. The job needs to write pull-requests.
    default: "false"
  github-token:
    description: The token that writes the comment.
    default: ${{ github.token }}
  if-no-key:
    description: What an empty key means, as on a fork's pull request. Either fail or skip.
    default: fail
  baseline:
    description: A run report or JUnit file to compare with; or auto, to keep one in the cache.
  accept-regressions:
    description: With baseline auto, make this run the baseline even if it has regressions.
    default: "false"
  name:
    description: Names the comment and the automatic baseline. By default each step has its own.
  plugins:
    description: Packages to install beside the plugin, one to a line, such as another provider.
  provider:
    description: Where the machines come from. By default vast.
  profile:
    description: A profile of [tool.remotegpu].
  shards:
    description: The number of machines.
  workers:
    description: Test processes at once per GPU.
  type:
    description: Acceptable GPU models, comma-separated.
  matrix:
    description: GPU models, comma-separated. The suite runs once on each.
  vram:
    description: The least memory per GPU.
  max-price:
    description: Dollars per machine-hour.
  budget:
    description: Dollars for the whole run, worst case.
  timeout:
    description: The limit of the whole run, such as 30m. No machine outlives it.
  image:
    description: The container image of the machines.
  install:
    description: The shell command that installs the project on the machines.

outputs:
  status:
    description: One of passed, failed, incomplete, interrupted, refused, empty and skipped.
    value: ${{ steps.finish.outputs.status }}
  exit-code:
    description: The exit code of pytest.
    value: ${{ steps.finish.outputs.exit-code }}
  total:
    description: The number of results.
    value: ${{ steps.finish.outputs.total }}
  passed:
    description: The number of tests that passed.
    value: ${{ steps.finish.outputs.passed }}
  failed:
    description: The number of tests that failed.
    value: ${{ steps.finish.outputs.failed }}
  errors:
    description: The number of errors, which include tests that did not run.
    value: ${{ steps.finish.outputs.errors }}
  skipped:
    description: The number of tests that were skipped.
    value: ${{ steps.finish.outputs.skipped }}
  xfailed:
    description: The number of tests that failed as expected.
    value: ${{ steps.finish.outputs.xfailed }}
  xpassed:
    description: The number of tests that passed unexpectedly.
    value: ${{ steps.finish.outputs.xpassed }}
  cost:
    description: Dollars spent.
    value: ${{ steps.finish.outputs.cost }}
  junit:
    description: The path of the JUnit file, if one was written.
    value: ${{ steps.finish.outputs.junit }}
  report:
    description: The path of the JSON run report, if one was written.
    value: ${{ steps.finish.outputs.report }}

# Python always runs with -I, so that it imports nothing from the workspace.
runs:
  using: composite
  steps:
    - name: Look for Python
      id: look
      shell: bash
      run: |
        if python3 -I -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
        then
          echo "found=true" >> "$GITHUB_OUTPUT"
        fi

    - name: Get Python
      id: python
      if: steps.look.outputs.found != 'true'
      uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
      with:
        python-version: "3.13"
        update-environment: false

    - name: Install pytest-remotegpu
      id: install
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.python.outputs.python-path }}
        INPUT_PLUGINS: ${{ inputs.plugins }}
      run: |
        checksum=$(printf '%s\n' "$GITHUB_ACTION_PATH" "$INPUT_PLUGINS" | cksum)
        venv="$RUNNER_TEMP/remotegpu/venv-${checksum%% *}"
        if [ ! -e "$venv/installed" ]; then
          packages=("${GITHUB_ACTION_PATH}[cov]")
          while read -r line; do
            [ -z "$line" ] || packages+=("$line")
          done <<< "${INPUT_PLUGINS//$'\r'/}"
          "${ACTION_PYTHON:-python3}" -I -m venv --clear "$venv"
          "$venv/bin/python" -I -m pip install -q --disable-pip-version-check -- "${packages[@]}"
          touch "$venv/installed"
        fi
        echo "python=$venv/bin/python" >> "$GITHUB_OUTPUT"

    - name: Read the inputs
      id: prepare
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        JOB_MATRIX: ${{ toJSON(matrix) }}
        INPUT_API_KEY: ${{ inputs.api-key }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_JUNIT: ${{ inputs.junit }}
        INPUT_COMMENT: ${{ inputs.comment }}
        INPUT_IF_NO_KEY: ${{ inputs.if-no-key }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ACCEPT_REGRESSIONS: ${{ inputs.accept-regressions }}
        INPUT_NAME: ${{ inputs.name }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_PROFILE: ${{ inputs.profile }}
        INPUT_SHARDS: ${{ inputs.shards }}
        INPUT_WORKERS: ${{ inputs.workers }}
        INPUT_TYPE: ${{ inputs.type }}
        INPUT_MATRIX: ${{ inputs.matrix }}
        INPUT_VRAM: ${{ inputs.vram }}
        INPUT_MAX_PRICE: ${{ inputs.max-price }}
        INPUT_BUDGET: ${{ inputs.budget }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_INSTALL: ${{ inputs.install }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action prepare

    - name: Restore durations and host history
      if: steps.prepare.outputs.history != ''
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.history }}
        key: ${{ steps.prepare.outputs.history-own }}${{ steps.prepare.outputs.leg }}
        restore-keys: |
          ${{ steps.prepare.outputs.history-own }}
          ${{ steps.prepare.outputs.history-shared }}

    - name: Restore the baseline
      if: steps.prepare.outputs.baseline != ''
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.baseline }}
        key: ${{ steps.prepare.outputs.baseline-own }}${{ steps.prepare.outputs.leg }}
        restore-keys: ${{ steps.prepare.outputs.baseline-own }}

    # The runner signals only the step's first process, so nothing may stand in front of it.
    - name: Run the tests
      id: run
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LEG: ${{ steps.prepare.outputs.leg }}
        INPUT_API_KEY: ${{ inputs.api-key }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action run

    - name: Report
      id: finish
      if: always() && steps.prepare.outputs.leg != ''
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LEG: ${{ steps.prepare.outputs.leg }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action finish

    - name: Save durations and host history
      if: always() && steps.finish.outputs.save-history == 'true'
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.history }}
        key: ${{ steps.prepare.outputs.history-own }}${{ steps.prepare.outputs.leg }}

    - name: Save the baseline
      if: always() && steps.finish.outputs.save-baseline == 'true'
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.baseline }}
        key: ${{ steps.prepare.outputs.baseline-own }}${{ steps.prepare.outputs.leg }}

    - name: Upload JUnit and the run report
      if: always() && steps.prepare.outputs.leg != ''
      # A full artifact store says nothing about the tests.
      continue-on-error: true
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: remote-gpu-${{ github.job }}-${{ steps.prepare.outputs.leg }}
        path: ${{ steps.prepare.outputs.results }}
        if-no-files-found: ignore

    - name: Destroy any machine that is left
      id: sweep
      if: always() && steps.prepare.outputs.leg != ''
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LEG: ${{ steps.prepare.outputs.leg }}
        INPUT_API_KEY: ${{ inputs.api-key }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action sweep
