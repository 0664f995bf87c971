"""A real sshd on 127.0.0.1 whose logins stay out of the real home."""

import os
import pwd
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from tests.simulators.processes import ProcessTree, wait_until, write_script
from tests.simulators.relay import LOOPBACK, Relay

__all__ = ["Relay", "Sshd", "client_env", "make_key"]

SSHD = "/usr/sbin/sshd"
SFTP_SERVERS = (
    "/usr/lib/openssh/sftp-server",
    "/usr/libexec/openssh/sftp-server",
    "/usr/lib/ssh/sftp-server",
)
USER = pwd.getpwuid(os.getuid()).pw_name


def make_key(path):
    """Write a key pair at `path` and `path`.pub, and return the public key."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


def client_env(folder):
    """Variables under which `ssh root@...` works, though only root's sshd can admit root."""
    if os.getuid() == 0:
        return {}
    folder = Path(folder).absolute()
    if not folder.exists():
        folder.mkdir(parents=True)
        for tool in ("ssh", "scp", "sftp"):
            # ssh keeps the first user that it is given.
            first = ["-o", f"User={USER}"] if tool == "ssh" else ["-S", str(folder / "ssh")]
            command = shlex.join([shutil.which(tool), *first])
            write_script(folder / tool, f'#!/bin/sh\nexec {command} "$@"\n')
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


class Sshd:
    """Start it with `start()` or `with`. Logins run in `home`, and see only `env`.

    The server's own files go in `folder`, and so does its log unless `output` is a descriptor.
    """

    host = LOOPBACK
    user = USER

    def __init__(self, folder, home=None, env=None, cwd=None, banner=None, output=None):
        self.folder = Path(folder).absolute()
        self.home = Path(home or self.folder / "home").absolute()
        self.authorized_keys = self.home / ".ssh" / "authorized_keys"
        self.log_file = self.folder / "sshd.log"
        self.port = None
        self._output = output
        self._tree = None
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home.mkdir(parents=True, exist_ok=True)
        self.host_key = make_key(self.folder / "host_key")
        self.refuse_logins(False)
        self._write_config(self._write_login_script(env or {}, cwd or self.home), banner)

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    def start(self):
        """Start it, or start it again: on the same port, unless that has been taken."""
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # Root's sshd insists on it.
        for _ in range(5):
            self.port = self.port or _free_port()
            if self._listen():
                return self
            self.stop()
            self.port = None
        raise RuntimeError(f"sshd did not start: {self.log_file.read_text()}")

    def stop(self):
        """End the server, its sessions and all that they started."""
        if self._tree:
            self._tree.stop()

    def pids(self):
        return self._tree.pids() if self._tree else []

    def authorize(self, public_key):
        self.authorized_keys.parent.mkdir(mode=0o700, exist_ok=True)
        self.authorized_keys.touch(mode=0o600)
        with self.authorized_keys.open("a") as keys:
            keys.write(public_key.strip() + "\n")

    def refuse_logins(self, refusing=True):
        """Deny every key, whatever authorized_keys says. Current sessions go on."""
        # sshd trusts no key while it cannot read its list of revoked ones.
        if refusing:
            (self.folder / "revoked").unlink(missing_ok=True)
        else:
            (self.folder / "revoked").touch()

    def client_options(self, key):
        """Options for ssh or scp that use the private `key` and none of the real user's files."""
        options = {
            "IdentityFile": f'"{key}"',
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "BatchMode": "yes",
            "UserKnownHostsFile": f'"{self.folder / "known_hosts"}"',
            "StrictHostKeyChecking": "accept-new",
        }
        return ["-F", os.devnull, *(f"-o{name}={value}" for name, value in options.items())]

    def _listen(self):
        pid_file = self.folder / "sshd.pid"  # Written once the port is bound.
        pid_file.unlink(missing_ok=True)
        argv = [SSHD, "-D", "-e", "-f", self.folder / "sshd_config", "-p", self.port]
        with self.log_file.open("ab") as log:
            self._tree = ProcessTree(argv, {}, self.folder, self._output or log)
        wait_until(lambda: pid_file.exists() or not self._tree.alive)
        return self._tree.alive

    def _write_login_script(self, env, cwd):
        env = {"PATH": "/usr/bin:/bin", "USER": USER, "LOGNAME": USER, **env, "HOME": self.home}
        assignments = shlex.join(f"{name}={value}" for name, value in env.items())
        return write_script(
            self.folder / "login",
            f"#!/bin/sh\ncd {shlex.quote(str(cwd))} || exit\n"
            f'exec /usr/bin/env -i SSH_CONNECTION="$SSH_CONNECTION" {assignments} '
            '/bin/bash --norc -c "${SSH_ORIGINAL_COMMAND:-exec /bin/bash --norc}"\n',
        )

    def _write_config(self, login_script, banner):
        lines = [
            f"ListenAddress {LOOPBACK}",
            f'HostKey "{self.folder}/host_key"',
            f'PidFile "{self.folder}/sshd.pid"',
            f'RevokedKeys "{self.folder}/revoked"',
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            f"ForceCommand exec {shlex.quote(str(login_script))}",
            # The user's shell runs the forced command, and looks for start-up files in HOME.
            f'SetEnv "HOME={self.home}"',
            "PermitUserRC no",
            "StrictModes no",
            "UsePAM no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "PrintMotd no",
            "MaxStartups 100",
        ]
        lines += [f"Subsystem sftp {path}" for path in SFTP_SERVERS if os.path.exists(path)][:1]
        # Newer servers ban an address after failed logins, and every client has the same one.
        probe = [SSHD, "-t", "-f", os.devnull, "-h", self.folder / "host_key"]
        probed = subprocess.run([*probe, "-oPerSourcePenalties=no"], capture_output=True)
        if b"Bad configuration option" not in probed.stderr:
            lines.append("PerSourcePenalties no")
        if banner:
            (self.folder / "banner").write_text(banner)
            lines.append(f'Banner "{self.folder}/banner"')
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")


def _free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]
