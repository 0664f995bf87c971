"""Real compilers behind the launcher. Each build is on a new machine, with one cache."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from pytest_remotegpu.agent.cache.areas import Area, Sources
from pytest_remotegpu.agent.cache.ccache import Ccache


@pytest.fixture
def build(tmp_path):
    """Returns what the library's `answer` returns, and whether the compile was a hit."""
    objects, log = tmp_path / "objects", tmp_path / "log"

    def run(files, command):
        home = tmp_path / f"machine{len(list(tmp_path.glob('machine*')))}"
        for name, text in files.items():
            (home / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            (home / "project" / name).write_text(text)
        environment = {**os.environ, "CCACHE_STATSLOG": str(log)}
        machine = SimpleNamespace(home=str(home), environment=environment, which=shutil.which)
        ccache = Ccache(machine)
        assert ccache.find(may_fetch=False), "ccache is not installed"
        area = Area("ccache", objects, "", variable="CCACHE_DIR")
        ccache.switch_on(area, Sources(str(home / "project")))
        ccache.reach_build_tools()
        log.write_text("")
        subprocess.run(command, shell=True, cwd=home / "project", env=environment, check=True)
        return ctypes.CDLL(home / "project/a.so").answer(), "_cache_hit" in log.read_text()

    return run


SOURCE = "#include <n.h>\nint answer(void) { return N; }\n"
LINK = " -fPIC -c a.c && cc -shared a.o -o a.so"


def test_a_new_header_that_hides_another(build):
    files, command = {"a.c": SOURCE, "far/n.h": "#define N 1"}, f"cc -Inear -I$PWD/far {LINK}"
    assert build(files, command) == (1, False)
    assert build(files, command) == (1, True)
    assert build({**files, "near/n.h": "#define N 2"}, command) == (2, False)


def test_the_requirements_of_an_isolated_build(build):
    def isolated(number, version):
        site = f"$PWD/../pip-build-env-{number}/overlay/lib/python3/site-packages"
        lay_out = f"mkdir -p {site}/n-{version}.dist-info; echo '#define N {version}' > {site}/n.h"
        return build({"a.c": SOURCE}, f"{lay_out}; cc -I{site} {LINK}")

    assert [isolated(1, 1), isolated(2, 1), isolated(3, 2)] == [(1, False), (1, True), (2, False)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    "flags", ["", "--generate-dependencies-with-compile --dependency-output d"]
)
def test_an_edit_to_the_hosts_side_of_a_cuda_file(build, flags):
    def with_cuda(in_header, in_source):
        source = (
            '#ifndef __CUDA_ARCH__\n#include "n.h"\n'
            f'extern "C" int answer() {{ return N + {in_source}; }}\n#endif\n'
        )
        command = f"$PYTORCH_NVCC {flags} -Xcompiler -fPIC -c a.cu -o a.o; nvcc -shared a.o -o a.so"
        return build({"a.cu": source, "n.h": f"#define N {in_header}"}, command)

    assert [with_cuda(1, 10), with_cuda(1, 10)] == [(11, False), (11, True)]
    assert [with_cuda(1, 20), with_cuda(2, 20)] == [(21, False), (22, False)]


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")
def test_an_image_without_ccache_gets_its_distributions_package(tmp_path):
    control = "Package: ccache\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    files = {
        "package/DEBIAN/control": control,
        "package/usr/bin/ccache": "",
        "sources.list": f"deb [trusted=yes] copy:{tmp_path} ./\n",
        "status": "",
        "apt.conf": f'Dir::Etc "{tmp_path}"; Dir::State::status "{tmp_path}/status";\n',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = {**os.environ, "APT_CONFIG": str(tmp_path / "apt.conf")}

    def ask(*command):
        subprocess.run(command, cwd=tmp_path, env=environment)

    ccache = Ccache(SimpleNamespace(home=str(tmp_path / "home"), ask=ask, which=lambda name: None))
    assert not ccache.find(may_fetch=True)
    ask("dpkg-deb", "--build", "package", "ccache.deb")
    deb = (tmp_path / "ccache.deb").read_bytes()
    where = f"Filename: ./ccache.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (tmp_path / "Packages").write_text(control + where)
    assert not ccache.find(may_fetch=False)
    assert ccache.find(may_fetch=True)
    assert not (tmp_path / "status").read_text()
