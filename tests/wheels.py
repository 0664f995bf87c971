"""Wheels made on the spot, so that installs are real and need no index."""

import importlib.metadata
import zipfile


def make_wheel(folder, name, version="1.0", empty=False, extras=(), requires=()):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Provides-Extra: {e}" for e in extras)]
    fields += [f"Requires-Dist: {requirement}" for requirement in requires]
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
        if not empty:
            wheel.writestr(f"{module}.py", f"version = {version!r}")
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields, ""]))
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return folder / f"{module}-{version}-py3-none-any.whl"


def repack(site_packages, folder):
    """A wheel of each distribution that is installed in `site_packages`."""
    folder.mkdir(parents=True, exist_ok=True)
    for info in site_packages.glob("*.dist-info"):
        with zipfile.ZipFile(folder / f"{info.stem}-py3-none-any.whl", "w") as wheel:
            for file in importlib.metadata.Distribution.at(info).files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
