"""A real Slurm of one node on loopback, with stand-in GPUs. Root or any other user can start it."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.simulators.image import STANDINS, Gpu, Image
from tests.simulators.login import own_hosts_env
from tests.simulators.processes import ProcessTree, wait_until, write_script
from tests.simulators.sshd import USER, Relay, Sshd

CLIENTS = ("sbatch", "srun", "squeue", "sinfo", "scancel", "scontrol")
# Slurm wants a device file for each GPU.
GPUS = {"/dev/null": "rtx_4090", "/dev/zero": "rtx_4090", "/dev/full": "a100-sxm4-80gb"}
CARDS = [Gpu(), Gpu(), Gpu("NVIDIA A100-SXM4-80GB", 81920, compute_cap="8.0")]
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={run}/munge.sock
StateSaveLocation={run}/state
SlurmdSpoolDir={run}/spool
SlurmctldPidFile={run}/slurmctld.pid
SlurmdPidFile={run}/slurmd.pid
SlurmdPort={node_port}
TaskProlog={run}/prolog
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=8 RealMemory=4096 \
Gres=gpu:rtx_4090:2,gpu:a100-sxm4-80gb:1
PartitionName=gpu Nodes=n1 Default=YES MaxTime=60 State=UP
PartitionName=short Nodes=n1 MaxTime=5 State=UP
"""


def program(name):
    found = shutil.which(name, path=f"{os.defpath}:/usr/sbin:/usr/local/bin:/usr/local/sbin")
    assert found, f"{name} is missing. Install slurm-wlm and munge."
    return found


class SlurmCluster:
    """Use it in a `with` block. With `login_node`, Slurm's commands work only through `ssh`."""

    def __init__(self, folder, image=None, login_node=False):
        self.folder = Path(folder).absolute()
        self.image = image or Image(self.folder / "image")
        self.relay = None
        self._login_node = login_node
        self._tools = self.folder / "bin"
        self._foreign = set()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._tools.mkdir(parents=True)
        self.node = self.image.container(self.folder / "node", gpus=CARDS)
        with self._stack as stack:
            # Sockets live here, and their paths must be short.
            self._run = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            self._configure()
            self._start_daemons()
            self._env = {"PATH": f"{self._tools}:{os.environ['PATH']}"}
            if self._login_node:
                self._start_login_node()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        with self._stack:
            # Jobs get their time to clean up, since part of what they make is in the real /tmp.
            if jobs := self.jobs():
                self.call("scancel", *jobs)
                self.wait_until(lambda: not self.jobs())

    def env(self):
        return self._env

    def call(self, name, *arguments):
        command = [self._run / name, *map(str, arguments)]
        done = subprocess.run(command, env={}, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def jobs(self, states="PD,R,S,CF,CG"):
        return self.call("squeue", "-h", "-t", states, "-o", "%i").split()

    def billing(self):
        """The jobs that hold GPUs or wait for them, other than those of `add_foreign`."""
        return [job for job in self.jobs() if job not in self._foreign]

    @staticmethod
    def wait_until(condition):
        """Each look starts a process or two, so it is not taken often."""
        return wait_until(lambda: condition() or time.sleep(0.7), timeout=200)

    def describe(self, job):
        fields = self.call("scontrol", "show", "job", job).split()
        return dict(field.partition("=")[::2] for field in fields)

    def add_foreign(self, *options):
        """Submit a job that the client under test did not."""
        usual = ("--parsable", "--output=/dev/null", "--chdir=/tmp", "-J", "remotegpu-my-own-job")
        job = self.call("sbatch", *usual, *options, "--wrap=/bin/sleep 600")
        self._foreign.add(job)
        return job

    def foreign(self):
        return self._foreign & set(self.jobs("PD,R"))

    def intercept(self, name, script):
        """Run shell code in place of a client's command, which is "$real" there."""
        real = shlex.quote(str(self._run / name))
        draft = write_script(self._tools / "draft", f"#!/bin/sh\nreal={real}\n{script}\n")
        draft.replace(self._tools / name)

    def cut_off_controller(self):
        """Clients find nothing at the controller's port, until `mend`. Each failure is counted."""
        script = f'SLURM_CONF={self._run}/down.conf "$real" "$@"; s=$?; echo >>"$0.failed"; exit $s'
        for name in CLIENTS:
            self.intercept(name, script)

    def failures(self, name):
        counted = self._tools / f"{name}.failed"
        return counted.stat().st_size if counted.exists() else 0

    def mend(self):
        for name in CLIENTS:
            self.intercept(name, 'exec "$real" "$@"')

    def _reserve_port(self):
        """A bound socket that never listens: Slurm can share its port, and nobody is given it."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _configure(self):
        run = self._run
        for name in ("state", "spool"):
            (run / name).mkdir()
        (run / "munge.key").touch(0o600)
        (run / "munge.key").write_bytes(os.urandom(1024))
        common = CONFIG.format(run=run, user=USER, node_port=self._reserve_port())
        for name, timeout in (("slurm.conf", 60), ("down.conf", 1)):
            own = f"SlurmctldPort={self._reserve_port()}\nMessageTimeout={timeout}\n"
            (run / name).write_text(own + common)
        lines = (f"Name=gpu Type={kind} File={file}\n" for file, kind in GPUS.items())
        (run / "gres.conf").write_text("".join(lines))
        # A job's login shell then finds the node's Python and driver, not this computer's.
        write_script(
            run / "prolog", f"#!/bin/sh\necho export HOME={shlex.quote(str(self.node.home))}\n"
        )
        exports = shlex.join(f"{name}={value}" for name, value in self.node.env.items())
        (self.node.home / ".profile").write_text(f"export {exports}\n")
        library = run / "loopback.so"
        compiler = ["cc", "-shared", "-fPIC", "-o", library, STANDINS / "loopback.c", "-ldl"]
        subprocess.run(compiler, check=True)
        for name in (*CLIENTS, "slurmctld", "slurmd"):
            variables = f"SLURM_CONF=${{SLURM_CONF:-{run}/slurm.conf}} LD_PRELOAD={library}"
            write_script(run / name, f'#!/bin/sh\n{variables} exec {program(name)} "$@"\n')
        self.mend()

    def _start_daemons(self):
        run, log, trees = self._run, self.folder / "daemons.log", []

        def start(*argv):
            with log.open("ab") as output:
                trees.append(ProcessTree(argv, {"PATH": os.defpath}, run, output))
            self._stack.callback(trees[-1].stop)

        def wait(condition):
            wait_until(lambda: not all(tree.alive for tree in trees) or condition())
            assert all(tree.alive for tree in trees), log.read_text()

        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start(program("munged"), "-F", "-f", *(f"--{k}={run}/munge.{v}" for k, v in files.items()))
        wait((run / "munge.sock").exists)
        start(run / "slurmctld", "-D")
        wait(lambda: "Running as primary" in log.read_text())
        start(run / "slurmd", "-D", "-N", "n1")
        wait(lambda: "slurmd started" in log.read_text())
        wait(lambda: self.call("sinfo", "-h", "-p", "gpu", "-o", "%T") == "idle")

    def _start_login_node(self):
        sshd = Sshd(self.folder / "login", env={"PATH": f"{self._tools}:{os.defpath}"})
        self.login = self._stack.enter_context(sshd)
        self.relay = Relay(sshd.port)
        self._stack.callback(self.relay.stop)
        self._env = {**own_hosts_env(sshd, self.relay.port), "REMOTE_GPU_HOSTS": "login"}
        # Without its config, this computer's own Slurm would look for a cluster elsewhere.
        for name in CLIENTS:
            write_script(sshd.folder / "user-bin" / name, "#!/bin/sh\nexit 127\n")
