"""The agent on a two-way stream: messages come in on stdin, the journal goes out on stdout.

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

from ...protocol.journal import Journal, Record
from ..setup.upload import archive_path
from ..setup.venv import remove_home
from .dispatch import Dispatcher
from .lease import ask_watchdog, set_deadline
from .process import kill_descendants

READY = b"REMOTEGPU-READY"
GONE = b"REMOTEGPU-GONE"
HEARTBEAT = b"-\n"
HEARTBEAT_S = 1.0
_OWNER_VARIABLE = "REMOTE_GPU_AGENT"


class Agent:
    def __init__(self, home: str, disposable: bool) -> None:
        self.home = home
        self.disposable = disposable
        os.environ[_OWNER_VARIABLE] = home
        self.journal = Journal(os.path.join(home, "journal"))
        self.boss = Dispatcher(home, self.journal)
        self.obeyed = 0
        self.uploaded = 0
        self.expires = float("inf")
        # Held by the one connection that may deliver messages.
        self.turn = threading.Lock()
        self.kept = False
        self.journal.append("hello")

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
            os.killpg(0, signal.SIGKILL)

    def receive(self, message: Record, reader: IO[bytes], writer: IO[bytes]) -> None:
        action = message["do"]
        if action == "follow":
            arguments = (message["after"], writer)
            threading.Thread(target=self.send_journal, args=arguments, daemon=True).start()
        elif action == "lease":
            self.expires = time.monotonic() + message["seconds"]
            set_deadline(self.home, str(message["until"]))
        elif action == "chunk":
            if not self.uploaded:
                self.journal.append("phase", name="uploading")
            with open(archive_path(self.home), "ab") as archive:
                self.uploaded += archive.write(reader.read(message["size"]))
        elif action == "keep":
            self.keep(message["until"])
        elif action == "quit":
            self.quit()
        else:
            self.obeyed += 1
            self.boss.obey(message)

    def send_journal(self, after: int, writer: IO[bytes]) -> None:
        journal = self.journal
        with contextlib.suppress(OSError, ValueError), open(journal.path, "rb") as file:
            for _ in range(after):
                file.readline()
            while True:
                with journal.changed:
                    journal.changed.wait_for(lambda: journal.size > file.tell(), HEARTBEAT_S)
                    waiting = journal.size - file.tell()
                writer.write(file.read(min(waiting, 1 << 20)) or HEARTBEAT)
                writer.flush()
                # Quick tests travel in batches, so that the controller need not wake for each.
                if any(worker.running_ahead for worker in self.boss.workers):
                    self.boss.awaits_orders.wait(0.03)
                self.boss.awaits_orders.clear()

    def keep(self, until: float) -> None:
        """Leave the machine as the next run, or a shell, needs it. We end with the connection."""
        self.boss.stopped = self.kept = True
        kill_descendants(_OWNER_VARIABLE, self.home)
        machine, job = self.boss.machine, self.boss.job
        variables = {k: v for k, v in machine.environment.items() if k not in job["secrets"]}
        with open(os.path.join(self.home, "shell"), "w") as file:
            json.dump([os.path.join(job["root"], job["cwd"]), variables], file)
        set_deadline(self.home, str(until))
        for name in ("socket", "journal", os.path.basename(archive_path(self.home))):
            os.unlink(os.path.join(self.home, name))
        self.journal.append("kept", obstacle=ask_watchdog(self.home))

    def quit(self) -> None:
        """Leave no process behind, and no file on a machine that stays."""
        try:
            self.boss.obey({"do": "stop"})
            # A moment for the fixtures of an interrupted test to be torn down.
            deadline = time.monotonic() + 3
            while self.boss.workers and time.monotonic() < deadline:
                if not any(inbox.unfinished_tasks for inbox in self.boss.inboxes):
                    break
                time.sleep(0.02)
            self.boss.end_servers()
            kill_descendants(_OWNER_VARIABLE, self.home)
            if not self.disposable:
                remove_home(self.home)
        finally:
            # The group holds the install and check commands, where /proc is missing.
            os.killpg(0, signal.SIGKILL)


def main(home: str, start: Record) -> None:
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
            kill_descendants(_OWNER_VARIABLE, home)
            remove_home(home)
        return
    _relay(connection)


def _become_daemon(home: str, start: Record, listener: socket.socket) -> None:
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
