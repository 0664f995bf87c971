"""The agent on a two-way stream: commands come in on stdin, the journal goes out on stdout.

On a remote machine it is a daemon that outlives the connection, and each login attaches to it.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import IO

from ...protocol.commands import Attach, Command, Keep, Stop
from ...protocol.events import Hello, Kept, Phase
from ...protocol.journal import GONE, HEARTBEAT, READY, Journal
from ..cache.channel import Channel
from ..setup.upload import archive_path
from ..setup.venv import remove_home
from .janitor import OWNER_VARIABLE, start_janitor
from .lease import ask_watchdog, set_deadline
from .process import kill_descendants
from .supervisor import Supervisor

HEARTBEAT_S = 1.0
# For the fixtures of an interrupted test to be torn down.
_TEARDOWN_S = 3
# For the upload of a run that is interrupted at its very start to be unpacked.
_UNPACKING_S = 8
# For a kept machine's last record to reach the controller.
_LAST_RECORD_S = 10


class Agent:
    def __init__(self, home: str, disposable: bool) -> None:
        self.home = home
        self.disposable = disposable
        os.environ[OWNER_VARIABLE] = home
        self.journal = Journal(os.path.join(home, "journal"))
        self.supervisor = Supervisor(home, self.journal)
        self.cache_channel = self.supervisor.cache_channel = Channel(self.journal.changed)
        self.obeyed = 0
        self.uploaded = 0
        self.expires = float("inf")
        # Held by the one connection that may deliver commands.
        self.turn = threading.Lock()
        self.kept = False
        self.journal.append(Hello(t="hello"))

    def serve(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        """Talk over one connection until it ends."""
        with self.turn, contextlib.suppress(OSError):
            writer.write(b"\n%s %d %d\n" % (READY, self.obeyed, self.uploaded))
            writer.flush()
            for line in reader:
                if not line.endswith(b"\n"):
                    break
                self.receive(json.loads(line), reader, writer)
        if self.kept:
            self.quit()

    def receive(self, command: Command, reader: IO[bytes], writer: IO[bytes]) -> None:
        if command["do"] == "follow":
            arguments = (command["after"], writer)
            threading.Thread(target=self.send_journal, args=arguments, daemon=True).start()
        elif command["do"] == "lease":
            self.expires = time.monotonic() + command["seconds"]
            set_deadline(self.home, str(command["until"]))
        elif command["do"] == "chunk":
            if not self.uploaded:
                self.journal.append(Phase(t="phase", name="uploading"))
            with open(archive_path(self.home), "ab") as archive:
                self.uploaded += archive.write(reader.read(command["size"]))
        elif command["do"] == "cache":
            self.cache_channel.receive(command, reader.read(command["size"]))
        elif command["do"] == "keep":
            self.keep(command)
        elif command["do"] == "quit":
            self.quit()
        else:
            self.obeyed += 1
            self.supervisor.obey(command)

    def send_journal(self, after: int, writer: IO[bytes]) -> None:
        journal, asked = self.journal, b""

        def has_news() -> bool:
            return journal.size > file.tell() or self.cache_channel.request not in (b"", asked)

        with contextlib.suppress(OSError, ValueError), open(journal.path, "rb") as file:
            for _ in range(after):
                file.readline()
            while True:
                with journal.changed:
                    journal.changed.wait_for(has_news, HEARTBEAT_S)
                    waiting, request = journal.size - file.tell(), self.cache_channel.request
                writer.write(file.read(min(waiting, 1 << 20)) or HEARTBEAT)
                # Only between two records.
                if waiting <= 1 << 20 and request != asked:
                    writer.write(asked := request)
                writer.flush()
                # Quick tests travel in batches, so that the controller need not wake for each.
                if self.supervisor.has_quick_tests():
                    self.supervisor.needs_answer.wait(0.03)
                self.supervisor.needs_answer.clear()

    def keep(self, command: Keep) -> None:
        """Leave the machine as the next run, or a shell, needs it. We end with the connection."""
        from ..setup.sync import RECEIVED, RECORDING

        if not RECEIVED.wait(_UNPACKING_S):
            self.journal.append(Kept(t="kept", obstacle="the project has not arrived on it"))
            return
        RECORDING.acquire()
        self.end_processes()
        machine, job = self.supervisor.machine, self.supervisor.job
        variables = {k: v for k, v in machine.environment.items() if k not in job["secrets"]}
        with open(os.path.join(self.home, "shell"), "w") as file:
            json.dump([os.path.join(job["root"], job["cwd"]), variables], file)
        for name in ("socket", "journal", os.path.basename(archive_path(self.home))):
            os.unlink(os.path.join(self.home, name))
        if self.disposable:
            set_deadline(self.home, str(command["until"]))
            obstacle = ask_watchdog(self.home)
        else:
            set_deadline(self.home, f"+{command['seconds']}")
            obstacle = start_janitor(self.home, command["seconds"])
        obstacle = obstacle and f"{obstacle}, so it could not end itself"
        self.kept = not obstacle
        self.journal.append(Kept(t="kept", obstacle=obstacle))
        # Behind a gateway, the connection outlasts the controller.
        threading.Timer(_LAST_RECORD_S, self.quit).start()

    def end_processes(self) -> None:
        self.supervisor.obey(Stop(do="stop"))
        deadline, workers = time.monotonic() + _TEARDOWN_S, self.supervisor.workers
        while any(worker.session for worker in workers) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.supervisor.end_servers()
        kill_descendants(OWNER_VARIABLE, self.home)

    def quit(self) -> None:
        """Leave no process behind, and no file on a machine that stays, unless it is kept."""
        try:
            if not self.kept:
                self.end_processes()
                if not self.disposable:
                    remove_home(self.home)
        finally:
            # The group holds the install and check commands, where /proc is missing.
            os.killpg(0, signal.SIGKILL)


def main(home: str, start: Attach) -> None:
    if not start["detach"]:
        with contextlib.suppress(OSError):
            os.setsid()
        agent = Agent(home, start["disposable"])
        agent.serve(sys.stdin.buffer, sys.stdout.buffer)
        agent.quit()
    login_folder = os.getcwd()
    os.chdir(home)  # The path of a socket may be only some 100 bytes long.
    if start["first"] and not os.path.exists("socket"):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("socket")
        listener.listen()
        if os.fork() == 0:
            os.chdir(login_folder)
            _become_daemon(home, start, listener)
        listener.close()
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect("socket")
    except OSError:
        os.write(1, b"\n" + GONE + b"\n")
        if not start["disposable"]:
            kill_descendants(OWNER_VARIABLE, home)
            remove_home(home)
        return
    _relay(connection)


def _become_daemon(home: str, start: Attach, listener: socket.socket) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(os.path.join(home, "agent.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A login does not see the container's variables, so the start script has saved them.
    with contextlib.suppress(FileNotFoundError), open(os.path.join(home, "environment")) as file:
        os.environ.update(json.load(file))
    agent = Agent(home, start["disposable"])
    agent.expires = time.monotonic() + start["lease"]
    listener.settimeout(0.2)
    current = None
    # A rented machine is ended by its watchdog, which goes by the provider's clock.
    while agent.disposable or time.monotonic() < agent.expires:
        with contextlib.suppress(socket.timeout):
            connection, _ = listener.accept()
            connection.settimeout(None)
            if current:
                with contextlib.suppress(OSError):
                    current.shutdown(socket.SHUT_RDWR)  # It may be frozen rather than closed.
            current = connection
            streams = (connection.makefile("rb"), connection.makefile("wb"))
            threading.Thread(target=agent.serve, args=streams, daemon=True).start()
    agent.quit()


def _relay(connection: socket.socket) -> None:
    def upstream() -> None:
        with contextlib.suppress(OSError):
            while data := sys.stdin.buffer.read1(1 << 16):  # type: ignore[union-attr]
                connection.sendall(data)
            # Not a full close: the controller waits for the daemon's end after a `quit`.
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=upstream, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := connection.recv(1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    os._exit(0)
