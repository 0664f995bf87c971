"""The faults of `sim.inject(name, times=1, skip=0, variant=..., **options)`.

A fault lets `skip` matches pass, then strikes `times` times (None: always). It matches calls or
new instances, as the second column says. The first variant is the default. Options show their
defaults; `seconds=None` means for ever, or for a hang until `sim.release()`.

A fault on calls takes `on=`, one or several of: search, create, list, old_list, show, destroy
(or just destroy_one, destroy_bulk), update, logs, download (a log's URL), attach, user, charges,
secrets.
"any" is all but download. It spares a container's own calls unless `caller="container"` or "any".

A "mid-run" fault strikes `after=0` seconds from the container's start, counted instead from the
moment that its log holds the text `when_log=`, if that is given.

================ ========= ================== ====================================================
fault            matches   variant            effect, options
================ ========= ================== ====================================================
bad_key          any       404, 401           "Invalid user key"
                           no_header          403
                           two_factor         401; search still works
                           session_expired    404
                           out_of_scope       401
throttle         any       live               429 with retry_after; seconds=1, headers=True
                           detail, spec, text the other 429 bodies; seconds=1, headers=False
search_quota     search    exhausted          429; seconds=21527, headers=True
gateway          any       502, 503, 504      an HTML page; the call has no effect
                           reset              connection reset
                           hang               silence, then a reset; seconds=None
loose_search     search    ignored_filters    the whole market, in the order asked for
                           no_offers          an empty list
                           null_fields        in every other offer; fields=None (all but the ids)
                           missing_fields     the same, left out
                           overlapping        each offer has a twin on the same GPUs
                           capped             rows=64 at most, instead of 512
offer_taken      create    404, 410, 400,     no_such_ask; the offer stays listed and stays taken
                           200, 409
                           gpu_conflict       400
create_lost      create    reset              rents, then resets the connection
                           502, 503, 504      rents, then sends an HTML page
                           garbage            rents, then sends a 200 that is not JSON
                           hang               rents, and holds the answer; seconds=None
create_false     create    with_id,           rents it stopped, and says success:false
                           without_id
create_refused   create    host_account       403
                           short_args         onstart and args may take only 4,096 characters
                           short_env          a value in env may take only 256 characters
no_credit        create    refuse             400 insufficient_credit
                           spend_rate_limit   the cap on new accounts
                 mid-run   mid_run            as sim.run_out_of_credit()
list_lag         instances missing            left out of calls=2 lists, and for seconds=0
                 at once   crowd              count=30 foreign rows, so ours are past page one
                           foreign            count=3 foreign rows; both take label=None
list_error       list      success_false      200 with no instances
                           deprecated         200 with the answer of the retired list
slow_pull        instances late               status_msg frozen for seconds=2
                           never              frozen for ever
never_starts     instances stopped            loading, with intended_status stopped
                           stopped_at_first   the same, in its first listing only; then it starts
boot_error       instances see BOOT_ERRORS    a fatal status_msg; status="loading"
early_start      instances null_status        runs while actual_status is null; seconds=2
                           ports_first        the same, but its `ports` are listed
bad_gpu          instances cuda_804           nvidia-smi works, cuInit returns 804
                           compat_driver      the same, but only through the image's libcuda
mangled_onstart  instances dollars            each `$` and the name after it are taken out of it
wrong_clock      instances shifted            time.time() is off by seconds=3600
outbid           mid-run   exited, stopped    as sim.outbid(); the variant is actual_status
host_offline     mid-run   offline, unknown   as sim.go_offline()
vanish           mid-run   gone               as sim.vanish()
restart          mid-run   killed             as sim.restart(); down_for=0
log_late         logs      403, 404           the URL fails for polls=2 downloads and seconds=0
                           no_url             no result_url
                           no_container       the file says "No such container"
log_stale        logs      older              the previous snapshot again
                           reused_url         the previous URL, renewed after polls=2 downloads
                           torn               the snapshot ends in the middle of its last line
                           noise              other lines between the container's
                           flood              lines=2500 enter the log, and push the rest past tail
ssh_trouble      instances late_sshd          no sshd for seconds=2
                           late_ports         no `ports` in the row for seconds=2
                           dead_direct        that route refuses connections
                           dead_proxy         likewise
                           key_refused        no key works for seconds=None
                           key_ignored        attach succeeds but installs nothing
                           drop_mid_copy      each route resets once, after nbytes=20000
destroy_fails    destroy   502, 503, 504,     that error; nothing is destroyed
                           500, 429
                           404                destroyed, but the answer is 404 not_found
                           404_alive          404 no_such_instance; nothing is destroyed
                           still_listed       200; destroyed after seconds=None
                 bulk      partial_bulk       200; only the first half is destroyed
client_killed    any       silent             this call, and all later ones of the account, reset
watchdog_blocked instances no_key             no CONTAINER_API_KEY
                           unreachable        its calls are reset for seconds=None
odd_answer       show      show_as_list       a list of one row
                           show_without_ports
                 list      padded_strings     whitespace around a row's strings
                 old_list  old_list_200       the retired list says so with a 200
                 user      balance_only       no `credit`
                 update    start_queued       a start finds no free GPU
================ ========= ================== ====================================================
"""

import threading

API_CALLS = frozenset(
    {"search", "create", "list", "old_list", "show", "destroy_one", "destroy_bulk"}
    | {"update", "logs", "attach", "user", "charges", "secrets"}
)
DESTROY = frozenset({"destroy_one", "destroy_bulk"})
EVERY_CALL = API_CALLS | {"download"}
GROUPS = {"any": API_CALLS, "destroy": DESTROY}
INSTANCES, AT_ONCE = frozenset({"instances"}), frozenset({"at_once"})

BOOT_ERRORS = {
    "daemon": "Error response from daemon: failed to create task for container",
    "pull_failed": "failed to pull image {image}",
    "manifest_unknown": "Error response from daemon: manifest for {image}: manifest unknown",
    "unauthorized": "Error response from daemon: unauthorized: authentication required",
    "access_denied": "Error response from daemon: pull access denied for {image}, repository does"
    " not exist or may require 'docker login': denied: requested access to the resource is denied",
    "no_space": "failed to register layer: no space left on device",
    "unexpected_eof": "f1555660aa88: unexpected EOF",
    "oci_runtime": "OCI runtime create failed: unable to start container process",
    "cdi": "failed to inject CDI devices: unresolvable CDI devices",
    "gpu_error": "Error: GPU error, unable to start instance.",
    "docker_build": "docker_build() error writing dockerfile",
    "secrets": "Secrets fetch failed",
}


def _variants(names, targets, **options):
    targets = frozenset({targets}) if isinstance(targets, str) else targets
    return dict.fromkeys(names.split(), (targets, options))


def _mid_run(names, **options):
    return _variants(names, INSTANCES, after=0, when_log=None, **options)


CATALOGUE = {
    "bad_key": _variants("404 401 no_header session_expired out_of_scope", API_CALLS)
    | _variants("two_factor", API_CALLS - {"search"}),
    "throttle": _variants("live", EVERY_CALL, seconds=1, headers=True)
    | _variants("detail spec text", EVERY_CALL, seconds=1, headers=False),
    "search_quota": _variants("exhausted", "search", seconds=21527, headers=True),
    "gateway": _variants("502 503 504 reset", EVERY_CALL)
    | _variants("hang", EVERY_CALL, seconds=None),
    "loose_search": _variants("ignored_filters no_offers overlapping", "search")
    | _variants("null_fields missing_fields", "search", fields=None)
    | _variants("capped", "search", rows=64),
    "offer_taken": _variants("404 410 400 200 409 gpu_conflict", "create"),
    "create_lost": _variants("reset 502 503 504 garbage", "create")
    | _variants("hang", "create", seconds=None),
    "create_false": _variants("with_id without_id", "create"),
    "create_refused": _variants("host_account short_args short_env", "create"),
    "no_credit": _variants("refuse spend_rate_limit", "create") | _mid_run("mid_run"),
    "list_lag": _variants("missing", INSTANCES, calls=2, seconds=0)
    | _variants("crowd", AT_ONCE, count=30, label=None)
    | _variants("foreign", AT_ONCE, count=3, label=None),
    "list_error": _variants("success_false deprecated", "list"),
    "slow_pull": _variants("late", INSTANCES, seconds=2) | _variants("never", INSTANCES),
    "never_starts": _variants("stopped stopped_at_first", INSTANCES),
    "boot_error": _variants(" ".join(BOOT_ERRORS), INSTANCES, status="loading"),
    "early_start": _variants("null_status ports_first", INSTANCES, seconds=2),
    "bad_gpu": _variants("cuda_804 compat_driver", INSTANCES),
    "mangled_onstart": _variants("dollars", INSTANCES),
    "wrong_clock": _variants("shifted", INSTANCES, seconds=3600),
    "outbid": _mid_run("exited stopped"),
    "host_offline": _mid_run("offline unknown"),
    "vanish": _mid_run("gone"),
    "restart": _mid_run("killed", down_for=0),
    "log_late": _variants("403 404", "logs", polls=2, seconds=0)
    | _variants("no_url no_container", "logs"),
    "log_stale": _variants("older torn noise", "logs")
    | _variants("reused_url", "logs", polls=2)
    | _variants("flood", "logs", lines=2500),
    "ssh_trouble": _variants("late_sshd late_ports", INSTANCES, seconds=2)
    | _variants("dead_direct dead_proxy key_ignored", INSTANCES)
    | _variants("key_refused", INSTANCES, seconds=None)
    | _variants("drop_mid_copy", INSTANCES, nbytes=20000),
    "destroy_fails": _variants("502 503 504 500 429 404 404_alive", DESTROY)
    | _variants("still_listed", DESTROY, seconds=None)
    | _variants("partial_bulk", "destroy_bulk"),
    "client_killed": _variants("silent", API_CALLS),
    "watchdog_blocked": _variants("no_key", INSTANCES)
    | _variants("unreachable", INSTANCES, seconds=None),
    "odd_answer": _variants("show_as_list show_without_ports", "show")
    | _variants("padded_strings", "list")
    | _variants("old_list_200", "old_list")
    | _variants("balance_only", "user")
    | _variants("start_queued", "update"),
}


class Fault:
    """Its options are attributes. `fired` counts its strikes."""

    def __init__(self, name, times=1, skip=0, variant=None, **options):
        _require("fault", [name], CATALOGUE)
        self.name, self.times, self.skip, self.fired = name, times, skip, 0
        self.variant = next(iter(CATALOGUE[name])) if variant is None else str(variant)
        _require(f"variant of {name}", [self.variant], CATALOGUE[name])
        self.targets, defaults = CATALOGUE[name][self.variant]
        self.caller = "account"
        on_calls = {"on": "any", "caller": "account"} if self.targets <= EVERY_CALL else {}
        _require(f"option of {name}/{self.variant}", options, defaults | on_calls)
        vars(self).update(defaults | on_calls | options)
        if on_calls:
            _require("caller", [self.caller], ("account", "container", "any"))
            self.targets = self._calls_named([self.on] if isinstance(self.on, str) else self.on)
        self._released = threading.Event()

    def __repr__(self):
        return f"<Fault {self.name}/{self.variant}, fired {self.fired}>"

    def release(self):
        """Let the calls that this fault holds go on."""
        self._released.set()

    def hold(self):
        self._released.wait(self.seconds)

    def clear(self):
        """Strike no more."""
        self.times = 0

    def _calls_named(self, names):
        known = {call: {call} for call in self.targets}
        known |= {name: calls & self.targets for name, calls in GROUPS.items()}
        known = {name: calls for name, calls in known.items() if calls}
        _require(f"call for {self.name}/{self.variant}", names, known)
        return frozenset().union(*(known[name] for name in names))


def _require(kind, names, known):
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind}: {name!r}; choose from {', '.join(sorted(known))}")


class Faults:
    """The injected faults. Of several with one name, the earliest that is due strikes."""

    def __init__(self):
        self.injected = []
        self._lock = threading.Lock()

    def for_call(self, request, name):
        caller = "container" if request.from_container else "account"
        with self._lock:
            for fault in self.injected:
                aimed = request.call in fault.targets and fault.caller in (caller, "any")
                if fault.name == name and aimed and _strikes(fault):
                    return fault
        return None

    def for_new_instance(self):
        """The faults that strike the next instance. Variants of ssh_trouble combine."""
        struck = {}
        with self._lock:
            for fault in self.injected:
                kind = fault.name, fault.variant if fault.name == "ssh_trouble" else None
                if fault.targets == INSTANCES and kind not in struck and _strikes(fault):
                    struck[kind] = fault
        return list(struck.values())


def _strikes(fault):
    if fault.times is not None and fault.fired >= fault.times:
        return False
    if fault.skip:
        fault.skip -= 1
        return False
    fault.fired += 1
    return True
