"""Brings the caches while the machine is set up, and stores what is new when it is done."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol import cache
from ...protocol.events import SetupProgress
from ..setup.changes import remove
from ..setup.resources import usable_cores
from . import areas
from .areas import Area, digest
from .ccache import Ccache
from .channel import Refused, TooSlow
from .clock import CompileClock
from .folder import CachedFolder, TooLarge, list_files

if TYPE_CHECKING:
    from ..daemon.session import Session
    from ..daemon.supervisor import Supervisor

_POLL_S = 0.25
_CLAIM_EVERY_S = 1.0
# Other machines wait for this one's build. It counts as done once no compiler has run for so long.
_BUILD_PAUSE_S = 30.0
# A shorter secret would turn up in any large file by chance.
_SHORTEST_SECRET = 8
_JAX_SETTINGS = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    # Their paths would become part of each key.
    "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
}


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


class Caches:
    def __init__(self, supervisor: Supervisor, spec: cache.CacheSpec) -> None:
        self._supervisor, self._spec = supervisor, spec
        self._machine, self._channel = supervisor.machine, supervisor.cache_channel
        self._clock = CompileClock(0.5 if spec["parts"] else 5.0)
        # A folder that has had a setback is taken off this list.
        self._folders: list[CachedFolder] = []
        self._objects: CachedFolder | None = None
        self._tools: dict[areas.Needs, str] = {"nothing": digest()}
        self._was_cut_short = False
        self._setbacks: set[cache.Setback] = set()
        self._fetching: threading.Thread | None = None
        self._sharing: threading.Thread | None = None
        self._is_built, self._is_waiting = threading.Event(), threading.Event()
        job = supervisor.job
        secrets = (job["env"].get(name, "") for name in job["secrets"])
        self._secrets = [os.fsencode(each) for each in secrets if len(each) >= _SHORTEST_SECRET]

    @contextlib.contextmanager
    def _guarded(self, folder: CachedFolder | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, TooSlow):
                self._setbacks.add("slow")
            elif isinstance(error, TooLarge):
                self._setbacks.add("large")
            elif not isinstance(error, Refused):
                self._setbacks.add("failed")
                traceback.print_exc()
            if folder and folder in self._folders:
                self._folders.remove(folder)
                folder.forget()

    def _add(self, area: Area, is_awaited: Callable[[], bool] | None = None) -> CachedFolder:
        is_awaited = is_awaited or self._is_waiting.is_set
        folder = CachedFolder(area, self._channel, self._clock, self._machine.home, is_awaited)
        self._folders.append(folder)
        return folder

    # Setting up.

    def prepare_machine(self) -> None:
        machine = self._machine
        self._supervisor.before_end.append(self._finish)
        self._supervisor.after_process.append(self._note_process)
        machine.before_install = self._before_install
        machine.before_build = self._unpack_named_folders
        try:
            machine.prepare()
        finally:
            # Other machines may be waiting, also for a build that has failed.
            self._is_built.set()
            if self._sharing:
                self._sharing.join()
        self._before_tests()

    def _before_install(self) -> None:
        with self._guarded():
            self._begin()

    def _begin(self) -> None:
        machine, spec = self._machine, self._spec
        compiles = cache.COMPILE in spec["parts"]
        # A build in place stays anyway, and must not come to depend on our folder.
        builds = cache.BUILD in spec["parts"] and not machine.in_place
        for area in areas.named_areas(machine, spec):
            folder = self._add(area)
            if area.folder.is_relative_to(machine.root):
                folder.ignored = set(list_files(area.folder))
        if compiles or builds:
            self._sources = sources = areas.Sources(machine.root)
            for area in areas.compile_areas(machine, spec, sources) if compiles else ():
                _empty_unless_marked(area, "key", area.key)
                self._add(area)
            self._ccache = Ccache(machine)
            is_needed = sources.loads_extensions or (builds and sources.has_native_code)
            if self._ccache.find(may_fetch=is_needed):
                area = areas.ccache_area(machine, spec)
                self._objects = self._add(area, self._is_build_waiting if builds else None)
            elif is_needed:
                self._setbacks.add("no_ccache")
        others = [each for each in self._folders if not (builds and each is self._objects)]
        self._fetching = _in_thread(lambda: self._prefetch(others))
        if builds and (objects := self._objects):
            self._ccache.switch_on(objects.area, self._sources)
            self._ccache.reach_build_tools()
            self._ccache.close_gate()
            self._sharing = _in_thread(lambda: self._share_build(objects))

    def _prefetch(self, folders: list[CachedFolder]) -> None:
        for folder in folders:
            with self._guarded(folder):
                folder.fetch()

    def _await_prefetch(self) -> None:
        self._is_waiting.set()
        if self._fetching:
            self._fetching.join()

    def _unpack_named_folders(self) -> None:
        """Before `build`, which may download into them."""
        if any(not folder.area.variable for folder in self._folders):
            self._await_prefetch()
        for folder in [each for each in self._folders if not each.area.variable]:
            with self._guarded(folder):
                folder.unpack(self._tools["nothing"])

    def _is_build_waiting(self) -> bool:
        return self._ccache.is_wanted() or self._is_built.is_set()

    def _share_build(self, objects: CachedFolder) -> None:
        """Compilers wait at the gate until all that is stored, or that another builds, is here."""
        ccache, tools = self._ccache, self._tools["nothing"]
        job = self._supervisor.job
        build = digest(self._sources.native, job["build"], job["python"])
        leads = False
        with self._guarded(objects):
            objects.fetch()
            objects.unpack(tools)
            while not self._is_build_waiting():
                self._is_built.wait(_POLL_S)
            if ccache.is_wanted() and build not in objects.builds:
                self._await_turn(digest(objects.area.key, build))
                objects.fetch()
                objects.unpack(tools)
                leads = build not in objects.builds
        ccache.open_gate()
        if leads:
            began = time.time()
            while not self._is_built.wait(_POLL_S):
                if time.time() > max([began, *self._clock.busy[-1:]]) + _BUILD_PAUSE_S:
                    break
            with self._guarded():
                objects.save(tools, self._secrets, False, build)
            with self._guarded(objects):
                objects.fetch()
        self._channel.ask(cache.Release(ask="release"))

    def _await_turn(self, key: str) -> None:
        shell, claim = self._machine.shell, cache.Claim(ask="claim", key=key, cores=usable_cores())
        while not self._channel.ask(claim)[0].get("ok"):
            if not shell.is_waiting:
                text = "Waiting for the build of another machine"
                self._supervisor.journal.append(SetupProgress(t="progress", text=text))
            shell.is_waiting = True
            if self._is_built.wait(_CLAIM_EVERY_S):
                break
        shell.is_waiting = False

    def _before_tests(self) -> None:
        with self._guarded():
            self._await_prefetch()
            tools = [each for each in self._folders if each.area.variable]
            if any(folder.area.needs != "nothing" for folder in tools):
                self._tools = areas.tool_digests(self._machine)
            for folder in tools:
                self._hand_to_tool(folder)

    def _hand_to_tool(self, folder: CachedFolder) -> None:
        area, environment = folder.area, self._machine.environment
        tools = self._tools[area.needs]
        if folder is not self._objects:
            _empty_unless_marked(area, "tools", tools)
            environment[area.variable] = str(area.folder)
        elif not self._sharing:
            self._ccache.switch_on(area, self._sources)
        if area.name == "jax":
            environment.update({**_JAX_SETTINGS, **environment})
        if area.name == "ccache" and "TORCH_EXTENSIONS_DIR" not in self._machine.job["env"]:
            # ninja goes by times and paths, so it starts afresh, and ccache gives it the objects.
            extensions = Path(self._machine.home, "caches", "torch_extensions")
            remove(extensions)
            environment["TORCH_EXTENSIONS_DIR"] = str(extensions)
        with self._guarded(folder):
            folder.unpack(tools)

    # The end.

    def _note_process(self, session: Session) -> None:
        self._was_cut_short |= session.finished is None

    def _finish(self) -> None:
        self._clock.stopped.set()
        compiled = saved = 0.0
        with self._guarded():
            folders = [] if self._spec["parts"] else areas.default_folders()
            written = {
                str(folder / name): status.st_mtime
                for folder in folders
                for name, status in list_files(folder).items()
            }
            compiled = self._clock.total(written)
            self._clock.writes = sorted(
                when for each in self._folders if each.area.variable for when in each.write_times()
            )
        for folder in self._folders:
            with self._guarded():
                saved += folder.seconds_saved()
                is_stopped = self._supervisor.stopped
                if folder.area.variable or not (is_stopped or self._was_cut_short):
                    folder.save(self._tools[folder.area.needs], self._secrets, hurries=is_stopped)
                elif folder.has_changed():
                    # The tools write their files whole, but a download may have been cut in half.
                    self._setbacks.add("cut_short")
        report = cache.Report(
            ask="report",
            compiled=round(compiled),
            saved=round(saved),
            setbacks=sorted(self._setbacks),
        )
        self._channel.ask(report)


def _empty_unless_marked(area: Area, kind: str, value: str) -> None:
    """On a kept machine, the folder may have been filled under another key, or by other tools."""
    mark = area.folder.with_suffix(f".{kind}")
    if mark.exists() and mark.read_text() != value:
        remove(area.folder)
    mark.parent.mkdir(exist_ok=True)
    mark.write_text(value)
