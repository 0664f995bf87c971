"""A command on a real pseudo-terminal, and a person who types into it."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios
import threading

from tests.harness import SCRIPTS, wait_until

CTRL_C, CTRL_D, UP, LEFT = "\x03", "\x04", "\x1b[A", "\x1b[D"
# A session's leader must claim its terminal, or Ctrl-C sends no signal.
CLAIM = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, project, *args):
        self._ours, self._theirs = pty.openpty()
        self._modes = termios.tcgetattr(self._theirs)
        self._received, self._seen = b"", 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", CLAIM, SCRIPTS / "pytest", *project.load, *args],
            cwd=project.path,
            env={**project.environment, "TERM": "xterm"},
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
            start_new_session=True,
        )
        project.started.append(self)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                self._received += data

    @property
    def raw(self):
        return self._received.decode(errors="replace")

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", self.raw)

    def expect(self, words):
        """Returns what has been shown since the last call, up to these words."""

        def is_shown():
            has_ended = self.process.poll() is not None
            assert words in self.text[self._seen :] or not has_ended, self.text
            return words in self.text[self._seen :]

        try:
            wait_until(is_shown, 60)
        except AssertionError:
            raise AssertionError(f"no {words!r} at the end of:\n{self.text}") from None
        start, self._seen = self._seen, self.text.index(words, self._seen) + len(words)
        return self.text[start : self._seen]

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def ask(self, line):
        """Returns what is shown up to the next prompt."""
        self.press(line + "\r")
        self.expect("\n")
        return self.expect("(Pdb) ")

    def finish(self):
        """Returns the exit code, once the terminal has proved to be as it was."""
        code = self.process.wait(120)
        assert termios.tcgetattr(self._ours) == self._modes
        os.close(self._theirs)
        self._reader.join(10)
        os.close(self._ours)
        return code
