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
    description: The token for the comment, the commit status, the base branch and the baseline's copy.
    default: ${{ github.token }}
  if-no-key:
    description: What an empty key means, as on a fork's pull request. Either fail or skip.
    default: fail
  baseline:
    description: A run report or JUnit file to compare with; or auto, to keep one in the cache.
  accept-regressions:
    description: With baseline auto, make this run the baseline even if it has regressions.
    default: "false"
  bisect:
    description: After new failures, find the commit since the baseline's that brought them.
    default: "false"
  name:
    description: Names the comment and the automatic baseline. By default each step has its own.
  plugins:
    description: Packages to install beside the plugin, one to a line, such as another provider.
  trusted:
    description: >-
      Whether the checkout's own settings may be used. With auto, they are unless it holds a fork's
      files. If not, they come from the base branch, and no secret is sent.
    default: auto
  pull-request:
    description: >-
      The number of the pull request whose latest commit is checked out, where the event names none.
      That commit gets a status, for which the job needs to write statuses.
  config:
    description: The file whose [tool.remotegpu] is used, relative to working-directory.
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
  matrix-profiles:
    description: Profiles of [tool.remotegpu], comma-separated. The suite runs once under each.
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
        if [ "$RUNNER_OS" = Windows ]; then
          echo "::error::This action needs a Linux or macOS runner. Use runs-on: ubuntu-latest."
          exit 1
        fi
        # A version manager behind `python3` would obey a file in the workspace.
        cd "$RUNNER_TEMP"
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
        cd "$RUNNER_TEMP"
        # The next step adds the plugins, so each list of them has an environment of its own.
        checksum=$(printf '%s\n' "$GITHUB_ACTION_PATH" "$INPUT_PLUGINS" | cksum)
        venv="$RUNNER_TEMP/remotegpu/venv-${checksum%% *}"
        python="$venv/bin/python"
        if [ -n "$ACTION_PYTHON" ]; then
          # Outside a hosted runner's own tool cache, that Python cannot find its library.
          # The later steps start it through a script, so that the job's variables stay as they are.
          export LD_LIBRARY_PATH="${ACTION_PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
          mkdir -p "$RUNNER_TEMP/remotegpu"
          printf '#!%s\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$BASH" "$LD_LIBRARY_PATH" "$python" > "$venv.sh"
          chmod +x "$venv.sh"
          python="$venv.sh"
        fi
        if [ ! -e "$venv/installed" ]; then
          "${ACTION_PYTHON:-python3}" -I -m venv --clear "$venv"
          "$python" -I -m pip install -q --disable-pip-version-check -- "${GITHUB_ACTION_PATH}[cov]"
          touch "$venv/installed"
        fi
        echo "python=$python" >> "$GITHUB_OUTPUT"

    - name: Check whose files are checked out
      id: check
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        JOB_MATRIX: ${{ toJSON(matrix) }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
        INPUT_TRUSTED: ${{ inputs.trusted }}
        INPUT_PULL_REQUEST: ${{ inputs.pull-request }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_PLUGINS: ${{ inputs.plugins }}
        INPUT_COMMENT: ${{ inputs.comment }}
        INPUT_NAME: ${{ inputs.name }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_PROFILE: ${{ inputs.profile }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action check

    - name: Read the inputs
      id: prepare
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LABEL: ${{ steps.check.outputs.label }}
        INPUT_API_KEY: ${{ inputs.api-key }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_JUNIT: ${{ inputs.junit }}
        INPUT_IF_NO_KEY: ${{ inputs.if-no-key }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ACCEPT_REGRESSIONS: ${{ inputs.accept-regressions }}
        INPUT_BISECT: ${{ inputs.bisect }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_PROFILE: ${{ inputs.profile }}
        INPUT_SHARDS: ${{ inputs.shards }}
        INPUT_WORKERS: ${{ inputs.workers }}
        INPUT_TYPE: ${{ inputs.type }}
        INPUT_MATRIX: ${{ inputs.matrix }}
        INPUT_MATRIX_PROFILES: ${{ inputs.matrix-profiles }}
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
        key: ${{ steps.prepare.outputs.history-own }}${{ steps.check.outputs.label }}
        restore-keys: |
          ${{ steps.prepare.outputs.history-own }}
          ${{ steps.prepare.outputs.history-shared }}

    - name: Restore what the machines have compiled
      if: steps.prepare.outputs.cache != ''
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.cache }}
        key: ${{ steps.prepare.outputs.cache-own }}${{ steps.check.outputs.label }}
        restore-keys: |
          ${{ steps.prepare.outputs.cache-own }}
          ${{ steps.prepare.outputs.cache-shared }}

    - name: Restore the baseline
      if: steps.prepare.outputs.baseline != ''
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.baseline }}
        key: ${{ steps.prepare.outputs.baseline-own }}${{ steps.check.outputs.label }}
        restore-keys: ${{ steps.prepare.outputs.baseline-own }}

    - name: Recover the baseline if the cache has lost it
      id: recover
      if: steps.prepare.outputs.baseline != ''
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LABEL: ${{ steps.check.outputs.label }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action recover

    # The runner signals only the step's first process, so nothing may stand in front of it.
    - name: Run the tests
      id: run
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LABEL: ${{ steps.check.outputs.label }}
        INPUT_API_KEY: ${{ inputs.api-key }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action run

    - name: Find the commit behind new failures
      id: bisect
      if: failure() && steps.prepare.outputs.bisect == 'true'
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LABEL: ${{ steps.check.outputs.label }}
        INPUT_API_KEY: ${{ inputs.api-key }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action bisect

    - name: Report
      id: finish
      if: always() && steps.check.outputs.label != ''
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LABEL: ${{ steps.check.outputs.label }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action finish

    - name: Save durations and host history
      if: always() && steps.finish.outputs.save-history == 'true'
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.history }}
        key: ${{ steps.prepare.outputs.history-own }}${{ steps.check.outputs.label }}

    - name: Save the baseline
      if: always() && steps.finish.outputs.save-baseline == 'true'
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.baseline }}
        key: ${{ steps.prepare.outputs.baseline-own }}${{ steps.check.outputs.label }}

    - name: Upload a copy of the baseline
      if: always() && steps.finish.outputs.baseline-artifact != ''
      continue-on-error: true
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.finish.outputs.baseline-artifact }}
        path: ${{ steps.finish.outputs.baseline-folder }}
        overwrite: true

    - name: Upload JUnit and the run report
      if: always() && steps.check.outputs.label != ''
      # A full artifact store says nothing about the tests.
      continue-on-error: true
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: remote-gpu-${{ github.job }}-${{ steps.check.outputs.label }}
        path: ${{ steps.check.outputs.results }}
        if-no-files-found: ignore

    - name: Destroy any machine that is left
      id: sweep
      if: always() && steps.check.outputs.label != ''
      shell: bash
      env:
        ACTION_PYTHON: ${{ steps.install.outputs.python }}
        ACTION_LABEL: ${{ steps.check.outputs.label }}
        INPUT_API_KEY: ${{ inputs.api-key }}
      run: exec "$ACTION_PYTHON" -Ium pytest_remotegpu.github.action sweep

    # Last, since it may take minutes, and no machine should wait for that.
    - name: Save what the machines have compiled
      if: always() && steps.finish.outputs.save-cache == 'true'
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.cache }}
        key: ${{ steps.prepare.outputs.cache-own }}${{ steps.check.outputs.label }}
