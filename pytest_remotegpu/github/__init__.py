"""GitHub Actions: what any run adds there, and the steps of `action.yml`.

The modules at this level turn a run report into what GitHub shows. `output` writes annotations and
log groups, `summary` the job summary and the text of a comment, and `commands` the runner's own
formats. The pytest plugin uses them whenever `GITHUB_ACTIONS` is set, with or without the action.
Everything that a machine sent is untrusted, and is escaped for the place where it is shown. `event`
reads what started the workflow, and `api` is the client of the REST API.

`action/` is an entry point, above the command line. Each step of `action.yml` is a process of its
own, `python -I -m pytest_remotegpu.github.action STEP`, and they share a `Plan` in `RUNNER_TEMP`.
No step holds both GitHub's token and the provider's key:

    step      holds   what it does
    check     token   decides whether the checkout is trusted; if not, fetches the base branch
    prepare   key     turns the inputs and the project's config into pytest's arguments
    recover   token   downloads the baseline, if the cache has lost it
    run       key     runs pytest, in the step's own process so that it gets the runner's signals
    finish    token   sets the outputs, and updates the caches, the comment and the commit status
    sweep     key     destroys the machines that still have this run's label

A step that refuses the run records why in the plan, and succeeds. `run` then fails with that reason
and `finish` reports it, so that a refusal shows in the same places as any other result. A new input
is read in `inputs`, settled in `prepare` and stored in the plan, since later steps get no inputs.
Anything that rents belongs in `run`, under the plan's label, so that `sweep` covers it.

A fork's checkout is only data for the machines. `trust` decides which checkouts are, and
`untrusted` builds their run from the base branch's settings alone. docs/forks.md has the rules.
"""
