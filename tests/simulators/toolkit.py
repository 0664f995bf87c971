"""An image that has stand-ins for torch and nvcc, as a provider's default images have the real."""

import shlex
import sys

from tests.simulators.image import STANDINS, Image
from tests.simulators.processes import write_script


class ToolkitImage(Image):
    torch, nvcc = "2.10.0+cu128", "12.9"
    # See the stand-in for nvcc.
    nvcc_fault = ""
    # Python source that runs at the start of each of the machine's interpreters.
    start_up = ""

    def container(self, *arguments, **options):
        container = super().container(*arguments, **options)
        (site,) = container.python.parents[1].glob("lib/*/site-packages")
        torch = (STANDINS / "torch.py").read_text()
        (site / "torch.py").write_text(f"{torch}\n__version__ = {self.torch!r}\n")
        (site / "_start_up.py").write_text(self.start_up)
        (site / "start_up.pth").write_text("import _start_up\n")
        command = [
            sys.executable,
            "-I",
            "-S",
            str(STANDINS / "nvcc.py"),
            self.nvcc,
            self.nvcc_fault,
        ]
        script = f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
        write_script(container.home.parent / "bin/nvcc", script)
        return container
