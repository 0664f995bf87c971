"""What the providers' tests share."""

import argparse

from pytest_remotegpu.options import destination
from pytest_remotegpu.settings import load_settings

# A provider from another package, with settings and keys of its own.
LAB = """
from pathlib import PurePosixPath
from pytest_remotegpu.providers import *
from pytest_remotegpu.providers.local import LocalProvider

def paths(value):
    return tuple(map(PurePosixPath, values.lines(value)))

ROOM = Setting("lab-room", values.choice(*"abcd"), "a", "100% a room", finds_machines=True)
MOUNT = Setting("lab-mount", paths, "", "", repeatable=True)
QUIET = Setting("lab-quiet", values.flag, "off", "")

class Lab(LocalProvider):
    name = "lab"
    own_settings = (ROOM, MOUNT, QUIET)
    key_variables = ("LAB_KEY", "OLD_LAB_KEY")

    def diagnose(self):
        yield Finding("door", "warning", f"room {self.settings[ROOM]} opens to {self.secrets[0]}")

@hookimpl
def pytest_remotegpu_providers():
    return [Lab]
"""


def settings_with(**options):
    return load_settings(
        argparse.Namespace(**{destination(k): v for k, v in options.items()}), {}, None
    )


def install_provider(site, module, source):
    """Makes `site` a folder in which a package with this module is installed."""
    metadata = site / f"{module}-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[pytest_remotegpu]\n{module} = {module}\n")
    (site / f"{module}.py").write_text(source)
    return site
