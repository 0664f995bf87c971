"""A machine's set-up in this process: the real packing, sync, install and build, with no link."""

import os
import subprocess
import venv

from pytest_remotegpu.agent.setup.prepare import Machine
from pytest_remotegpu.agent.setup.shell import SetupError
from pytest_remotegpu.agent.setup.upload import archive_path
from pytest_remotegpu.engine.warm_pool import changes_since, stamps_of
from pytest_remotegpu.project.archive import pack
from pytest_remotegpu.project.worktree import WorkTree
from pytest_remotegpu.protocol.journal import Journal
from pytest_remotegpu.protocol.spec import JobSpec

# An installer that takes milliseconds: `sh pip.sh NAME==VERSION...`.
PIP = """\
for site in "$(sed -n 's|^exec \\(.*\\)/bin/python .*|\\1|p' "$(command -v python)")"/lib/*/site-*
do
  for pin; do
    name=${pin%%=*} version=${pin##*=}
    rm -rf "$site/$name"-*
    mkdir "$site/$name-$version.dist-info"
    echo "version = '$version'" > "$site/$name.py"
    echo "$name.py,," > "$site/$name-$version.dist-info/RECORD"
  done
done
"""


def tree_of(folder):
    names = []
    for top, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(top, name))]
        names += [os.path.relpath(os.path.join(top, name), folder) for name in files + links]
    return WorkTree(folder, names)


class Host:
    """Its image has a Python without packages. With `keep`, each `set_up` is the next run's."""

    def __init__(self, folder, keep=True):
        self.home, self.keep = folder / "agent", keep
        self.root = self.home / "project"
        self.home.mkdir(parents=True)
        venv.create(folder / "image", symlinks=True)
        self.python = folder / "image/bin/python"
        (self.site,) = folder.glob("image/lib/*/site-packages")
        self.sent, self.secrets = {}, []
        self.journal = Journal(str(folder / "journal"))

    def set_up(self, folder, **settings):
        """Returns the name of the step that has failed, if one has."""
        tree = tree_of(folder)
        stamps = stamps_of(tree)
        changes = changes_since(self.sent, stamps)
        self.sent, tree.files = stamps, changes.to_send
        pack(tree, self.home / os.path.basename(archive_path("")), self.secrets, print)
        job = dict.fromkeys(JobSpec.__annotations__)
        job.update(home=str(self.home), root=str(self.root), project="", cwd="", check="")
        job.update(python=str(self.python), pythons=[], tools="", install_env={}, workers=1)
        job.update(keep=self.keep, env={}, secrets=[], args=[], needs={})
        job["source"] = {"deleted": changes.to_delete, "partial": changes.is_partial}
        self.machine = Machine({**job, **settings}, self.journal)
        try:
            self.machine.prepare()
            for step in self.machine.postponed:
                step()
        except SetupError as error:
            return error.args[0]
        return None

    def shell(self, script):
        """Runs where the tests would, and returns what it prints."""
        environment = {**self.machine.environment, "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(
            ["sh", "-c", script], cwd=self.root, env=environment, capture_output=True, text=True
        )
        return done.stdout.strip()
