"""Gets a machine ready to test. This code runs in the daemon, on the image's Python.

`prepare.Machine` goes through the steps: get the source, check the driver, choose the interpreter,
install, build. The controller has decided what each step does (see `project/`), and sends it as
shell commands in the `SetupSpec`. `shell` runs them, and a step that fails raises `SetupError`.
The controller then decides whether the host or the job is at fault.

The result is an interpreter and a set of environment variables, with which the tests run. Once the
steps are done, the file `prepared` in the agent's folder says so. A restarted container or a kept
machine then skips the install, unless `sync` finds that its inputs have changed.

`health` runs the GPU check in `probe`, and `resources` reads the container's limits. The other
modules serve only some jobs, and are imported where they are used, so that the logs link can leave
them out: `upload` and `repository` for an upload, `venv` for a host that outlives the run, and
`activation` for conda and pixi.

`sync` makes a kept machine like a fresh one. It has `changes` for the project's folder, `packages`
for Python's, `inputs` and `redo` to decide which steps run again, and `stale_caches`.
"""
