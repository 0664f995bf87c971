"""The part of an instance that really runs: its files, processes, log and network routes."""

import os
import re
import shutil

from tests.simulators.image import Gpu
from tests.simulators.processes import ProcessTree, write_script
from tests.simulators.sshd import Relay, Sshd
from tests.simulators.vast.log_pipe import LogPipe

BANNER = (
    "Welcome to vast.ai. If authentication fails, try again after a few seconds,"
    " and double check your ssh key.\nHave fun!\n"
)
LAUNCHER = 'echo "Running onstart.sh"; /bin/bash "$HOME/onstart.sh"; exec sleep infinity'

# Vast appends this to root's .bashrc, which bash reads for a command over SSH too. Ubuntu's file
# returns before it is reached, and Debian's does not. Without a terminal, tmux fails at once.
TMUX_HOOK = """if [ ! -e ~/.no_auto_tmux ] && [ -n "$SSH_CONNECTION" ]; then
  echo 'open terminal failed: not a terminal' >&2; exit 1
fi
"""


def needs_compat_driver(image, offer):
    """Whether NVIDIA's container toolkit puts the image's newer libcuda before the host's, on a
    GeForce card, which refuses it. Only the entrypoint of Vast's images would undo that.
    """
    toolkit = re.search(r"^vastai/.*cuda-(\d+\.\d)", image)
    is_geforce = re.match(r"[RG]TX \d", offer.get("gpu_name") or "RTX 4090")
    return bool(toolkit and is_geforce and float(toolkit[1]) > (offer.get("cuda_max_good") or 99))


def gpus_of(offer):
    name = offer.get("gpu_name") or "RTX 4090"
    capability = offer.get("compute_cap") or 890
    gpu = Gpu(
        name=f"NVIDIA GeForce {name}" if name.startswith("RTX") else f"NVIDIA {name}",
        memory_mib=offer.get("gpu_ram") or Gpu.memory_mib,
        driver_version=offer.get("driver_version") or Gpu.driver_version,
        compute_cap=f"{capability // 100}.{capability % 100 // 10}",
    )
    return [gpu] * (offer.get("num_gpus") or 1)


class Machine:
    def __init__(self, folder, container, runtype, has_direct_ports):
        self.container = container
        self.log = LogPipe(container.pid1 / "fd" / "1")
        (container.pid1 / "fd" / "2").symlink_to("1")
        self.sshd = self.direct = self.proxy = self._pid1 = None
        if runtype != "args":
            self.sshd = Sshd(
                folder / "sshd",
                container.home,
                container.login_env,
                banner=BANNER,
                output=self.log.writer,
            )
            self.proxy = Relay()
            if "ssh_direc" in runtype and has_direct_ports:
                self.direct = Relay()
        self.relays = [relay for relay in (self.direct, self.proxy) if relay]

    def start(self, onstart, args, variables):
        """Start PID 1 and return its tree. Raises FileNotFoundError for a missing executable."""
        home, env = self.container.home, {**self.container.env, **variables}
        if self.sshd:
            write_script(home / "onstart.sh", onstart or "")
            argv = ["/bin/sh", "-c", LAUNCHER]
        else:
            # The image has no entrypoint of its own.
            name, *rest = ([onstart] if onstart else []) + args or [""]
            executable = shutil.which(
                os.path.join(home, name) if "/" in name else name, path=env["PATH"]
            )
            if not executable:
                raise FileNotFoundError(f'exec: "{name[:200]}": executable file not found')
            argv = [executable, *rest]
        environ = "".join(f"{name}={value}\0" for name, value in env.items())
        (self.container.pid1 / "environ").write_text(environ)
        self._pid1 = ProcessTree(argv, env, home, self.log.writer)
        return self._pid1

    def start_sshd(self):
        self.sshd.start()
        for relay in self.relays:
            relay.target_port = self.sshd.port

    def pids(self):
        return [pid for tree in (self._pid1, self.sshd) if tree for pid in tree.pids()]

    def kill(self):
        # A stopped sshd's port may go to another machine.
        for relay in self.relays:
            relay.target_port = None
        for tree in (self._pid1, self.sshd):
            if tree:
                tree.stop()

    def close(self):
        self.kill()
        for relay in self.relays:
            relay.stop()
        self.log.close()
