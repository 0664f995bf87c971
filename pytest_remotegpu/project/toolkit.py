"""How much of the CUDA toolkit a project's build needs.

A slim image has nvcc, and none of the files with which one builds against cuBLAS and its like.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..core import cuda_libraries
from ..errors import UsageError
from ..settings import Settings
from .metadata import Project

# By a sign that the install or the build runs a tool: that tool's files.
_FILES_OF_TOOLS = {
    "cmake|scikit.build": (*(f"{'*/' * n}CMakeLists.txt" for n in range(3)), "cmake/*.cmake"),
    "meson": ("meson.build", "*/meson.build"),
    r"\bmake\b": ("Makefile", "*/Makefile"),
}
# As in `-lcublas`, `"cublas"`, `CUDA::cublas` and `CUDA_CUBLAS_LIBRARIES`. Not as in the package
# `nvidia-cublas`, or in `torch.backends.cudnn`.
_LIBRARY = re.compile(rf"(?<![\w.-])(?:-l|lib|CUDA_)?({cuda_libraries.NAMES})", re.IGNORECASE)
_FINDS_TORCH = re.compile(r"find_package\s*\(\s*Torch\b", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")
# uv's settings for dependencies that are compiled against the environment's torch.
_UV_BUILDS = {"no-build-isolation", "no-build-isolation-package", "extra-build-dependencies"}


class ToolkitUse(NamedTuple):
    # Why the build needs the whole toolkit, as in "setup.py uses cublas". Empty if it does not.
    links: str = ""
    # Whether the install may compile against torch, whose headers include those of the libraries.
    builds_against_torch: bool = False


def toolkit_use(project: Project, settings: Settings) -> ToolkitUse:
    against_torch = project.builds_against_torch or bool(_UV_BUILDS & set(project.tool("uv")))
    return ToolkitUse(next(_reasons_to_link(project, settings), ""), against_torch)


def _reasons_to_link(project: Project, settings: Settings) -> Iterator[str]:
    texts = {
        "setup.py": project.setup_py.text,
        "`install`": settings.install or "",
        "`build`": settings.build or "",
    }
    signs = "\n".join([*texts.values(), *project.build_requirements]).lower()
    for sign, patterns in _FILES_OF_TOOLS.items():
        for pattern in patterns if re.search(sign, signs) else ():
            for path in sorted(project.folder.glob(pattern)):
                name = path.relative_to(project.folder).as_posix()
                # A generated Makefile can be too large to read, which is no reason to refuse a run.
                with contextlib.suppress(UsageError, OSError):
                    texts[name] = project.text(name)
    for name, text in texts.items():
        code = _COMMENT.sub("", text)
        if found := _LIBRARY.search(code):
            yield f"{name} uses {found[1].lower()}"
        elif _FINDS_TORCH.search(code):
            yield f"{name} uses torch's CMake package, which links to cublas"
