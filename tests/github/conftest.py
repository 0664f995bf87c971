import filelock
import pytest

from tests.harness import Project
from tests.simulators.github.api import CommentsApi
from tests.simulators.github.runner import Repository
from tests.simulators.image import Image
from tests.wheels import repack


@pytest.fixture
def api():
    with CommentsApi() as server:
        yield server


@pytest.fixture(scope="session")
def action_venv(images):
    """Made once for all workers, by the action's own step, from wheels of our own packages."""
    base = images.with_name("action")
    with filelock.FileLock(images.with_name("action.lock")):
        if not base.exists():
            base.mkdir()
            needed = Image(images, ("pytest-remotegpu", "pytest-cov", "hatchling"))
            repack(needed.site_packages, base / "wheels")
            next(base.glob("wheels/pytest_remotegpu-*")).unlink()
            offline = {
                "PIP_NO_INDEX": "1",
                "PIP_FIND_LINKS": str(base / "wheels"),
                "PIP_CONFIG_FILE": "/dev/null",
                "PIP_COMPILE": "0",
            }
            project = Project(base)
            # Nothing in the workspace may be imported, or installed.
            project.write(venv="raise SystemExit(9)", pip="raise SystemExit(9)", setup="no")
            job = Repository(project).job(env=offline).run(until="install")
            assert not job.failed, job
    (stamp,) = base.glob("runner temp/remotegpu/venv-*/installed")
    return stamp.parent
