"""Image, driver and GPU are chosen together: every torch with every Python, on each table."""

import argparse
import itertools
import re

import pytest

from pytest_remotegpu.errors import NoOffers
from pytest_remotegpu.project.toolkit import ToolkitUse
from pytest_remotegpu.project.workload import ImageChoice
from pytest_remotegpu.providers import Workload, load_provider
from pytest_remotegpu.providers.gpus import Flavor, offers_from
from pytest_remotegpu.providers.images import PUBLIC_IMAGES, VAST_IMAGES, platform_for
from pytest_remotegpu.providers.vast.conditions import conditions_for
from pytest_remotegpu.settings import load_settings
from tests.project.test_recipe import detect, package
from tests.simulators.vast import make_offer

# These facts are written out again, from the sources, so that the product's tables are checked.
PYPI = {
    "2.0.1": 11.7,
    "2.1.2": 12.1,
    "2.3.1": 12.1,
    "2.4.1": 12.1,
    "2.5.1": 12.4,
    "2.6.0": 12.4,
    "2.7.1": 12.6,
    "2.8.0": 12.8,
    "2.9.1": 12.8,
    "2.10.0": 12.8,
    "2.11.0": 13.0,
    "2.12.1": 13.0,
    "2.13.0": 13.0,
    "2.14.1": 13.0,
    "2.15.0": 13.2,
    "2.16.0": 13.2,
}
PYTHONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
GPUS = {
    "P40": 6.1,
    "V100": 7.0,
    "T4": 7.5,
    "RTX 3060": 8.6,
    "H100": 9.0,
    "B200": 10,
    "RTX 5090": 12,
}
DRIVERS = [12.2, 12.6, 12.8, 12.9, 13.0, 13.2]
ON_VAST = {
    *itertools.product(["2.7.1", "2.8.0"], PYTHONS[1:5]),
    *itertools.product(["2.9.1", "2.10.0", "2.11.0", "2.12.1", "2.13.0"], PYTHONS[1:6]),
}


def has_kernels(torch, cuda, capability):
    if cuda < 12.8:
        return capability <= (8.9 if cuda < 11.8 else 9.0)
    has_volta = cuda < 13 and torch in ("2.8.0", "2.9.1", "2.10.0")
    return capability >= (7.0 if has_volta else 7.5)


def provider_with(name, **options):
    environ = {f"REMOTE_GPU_{key.upper()}": value for key, value in options.items()}
    return load_provider(
        load_settings(argparse.Namespace(), {"REMOTE_GPU_PROVIDER": name, **environ}, None)
    )


def admitted(provider):
    """The pairs of GPU and driver that the provider would rent."""
    needs = provider.platform.needs
    if provider.name == "vast":
        conditions = conditions_for(provider.settings, needs)
        for (gpu, capability), driver in itertools.product(GPUS.items(), DRIVERS):
            row = make_offer(
                1, gpu_name=gpu, compute_cap=round(capability * 100), cuda_max_good=driver
            )
            if all(each.holds(row) for each in conditions):
                yield capability, driver
    else:
        offers = offers_from([Flavor(gpu, gpu, 1) for gpu in GPUS], provider.settings, needs)
        drivers = [driver for driver in DRIVERS if driver >= provider.cuda]
        yield from itertools.product({offer.capability for offer in offers}, drivers)


@pytest.mark.parametrize("capability", ["6.0", "7.5"])
@pytest.mark.parametrize("name", ["vast", "runpod"])
@pytest.mark.parametrize("links", ["", "setup.py uses cublas"])
def test_every_combination_gets_only_hosts_that_can_run_it(name, capability, links):
    toolkit_use = ToolkitUse(links)
    provider = provider_with(name, capability=capability, shards="1", retries="0")
    for pin, python in itertools.product([None, *PYPI], PYTHONS):
        last = {"3.9": "2.8.0", "3.10": "2.14.1"}.get(python, "2.16.0")
        if pin and list(PYPI).index(pin) > list(PYPI).index(last):
            continue  # There is no such wheel.
        choice = ImageChoice(
            [f"torch=={pin}" if pin else "torch"],
            [python],
            provider.settings,
            provider,
            toolkit_use,
        )
        provider.prepare(choice.workload(["torch"], None, []))
        image, case = provider.image, (pin, python, provider.image)

        assert not (links and "mini" in image), case
        toolkit = float(re.search(r"cuda[-:]?(\d+\.\d)", image)[1])
        found = re.search(r"pytorch:([\d.]+)-(?:cu(\d+))?", image)
        there = ON_VAST if name == "vast" else {("2.10.0", "3.12")}
        assert bool(found) == ((pin or "2.10.0", python) in there) != choice.downloads_torch, case
        if found:
            torch, cuda = found[1], int(found[2]) / 10 if found[2] else toolkit
            assert torch == (pin or torch), case
            assert name != "vast" or f"-py{python.replace('.', '')}-" in image, case
        else:
            torch, cuda = pin or last, PYPI[pin or last]
        assert int(toolkit) == max(12, int(cuda)), case

        hosts = set(admitted(provider))
        assert all(driver >= max(toolkit, int(cuda)) for _, driver in hosts), case
        can = {c for c in GPUS.values() if c >= float(capability) and has_kernels(torch, cuda, c)}
        assert {gpu for gpu, _ in hosts} == can, case


@pytest.mark.parametrize("images", [VAST_IMAGES, PUBLIC_IMAGES], ids=["vast", "public"])
def test_each_images_name_tells_what_the_table_says(images):
    others = PUBLIC_IMAGES if images is VAST_IMAGES else VAST_IMAGES
    for image in images.table:
        provider = provider_with("vast", image=image.name)
        read = platform_for(others, provider.settings, Workload()).image
        assert (read.cuda, read.torch) == (image.cuda, image.torch)


def lock(version, index="https://index.example/simple"):
    torch = (
        f'[[package]]\nname = "torch"\nversion = "{version}"\nsource = {{ registry = "{index}" }}'
    )
    own = (
        '[[package]]\nname = "a"\nsource = { editable = "." }\ndependencies = [{ name = "torch" }]'
    )
    return {**package(["torch"]), "uv.lock": f"{own}\n{torch}"}


CU128 = "--extra-index-url https://index.example/whl/cu128\ntorch==2.7.0"


@pytest.mark.parametrize(
    ("files", "settings", "image", "driver", "newest_gpu"),
    [
        ({}, {}, "pytorch:2.10.0-cu128-cuda-12.9-mini-py312-2026-08-21", 12.9, None),
        ({".python-version": "3.11"}, {}, "pytorch:2.10.0-cu128-cuda-12.9-mini-py311", 12.9, None),
        (package(["torch"]), {"python": "3.15"}, "base-image:cuda-13.0.3", 13.0, None),
        (package(["torch>=2.1,<2.7"]), {}, "base-image:cuda-12.9-mini", 12.9, 9.0),
        (package(["torch==2.7.1+cu128"]), {}, "pytorch:2.7.1-cu128", 12.9, None),
        (package(["torch==2.7.1+cu126"]), {}, "base-image:cuda-12.9-mini", 12.9, 9.0),
        (package(["torchvision==0.23.0"]), {}, "pytorch:2.8.0-cu128", 12.9, None),
        (package(["torch", "jax[cuda13]"]), {}, "pytorch:2.10.0-cu130", 13.2, None),
        (package(["torch==2.5.1", "cupy"]), {}, "base-image:cuda-12.8.1", 12.8, 9.0),
        (package(["torch>=2.12"]), {"cuda": "12.9"}, "pytorch:2.13.0-cu126", 12.9, 9.0),
        (package(["torch"]), {"type": "P40", "capability": "6"}, "2.13.0-cu126", 12.9, 9.0),
        (package(["cupy"]), {"cuda": "13"}, "base-image:cuda-13.0.3", 13.0, None),
        ({"requirements.txt": "torch==2.7.0"}, {}, "base-image", 12.9, 9.0),
        ({"requirements.txt": CU128}, {}, "base-image", 12.9, None),
        ({}, {"install": "pip install torch==2.5.1 ."}, "base-image", 12.8, 9.0),
        (lock("2.7.1"), {}, "base-image:cuda-12.9-mini", 12.9, 9.0),
        (lock("2.5.1+cu121"), {}, "base-image:cuda-12.9-mini", 12.9, 9.0),
        (lock("2.7.1", "https://index.example/whl/cu128"), {}, "base-image", 12.9, None),
        (lock("2.8.0"), {"image": "mine:1"}, "mine:1", 12.0, None),
        (lock("2.8.0"), {"image": "mine:cuda12.4"}, "mine", 12.4, None),
        (lock("2.16.0"), {}, "base-image:cuda-13.0.3", 13.0, None),
        (package(["torch==2.7.1"]), {"image": "mine:cu128"}, "mine", 12.8, None),
        ({}, {"image": "vastai/pytorch:2.6.0-cu126-cuda-12.9-mini"}, "2.6.0", 12.9, 9.0),
    ],
)
def test_from_a_projects_files(project, files, settings, image, driver, newest_gpu):
    recipe = detect(project, files, **settings)
    platform = platform_for(
        VAST_IMAGES, provider_with("vast", **settings).settings, recipe.workload
    )
    assert image in platform.image.name
    assert (platform.needs.driver, platform.needs.newest_gpu) == (driver, newest_gpu)


def test_a_gpu_that_the_torch_cannot_use_is_explained():
    provider = provider_with("runpod", type="5090")
    choice = ImageChoice(["torch==2.7.1"], [], provider.settings, provider, ToolkitUse())
    provider.prepare(choice.workload(["torch"], None, []))
    flavors = [Flavor("old", "RTX 3060", 1), Flavor("new", "RTX 5090", 1)]
    with pytest.raises(NoOffers, match=r"torch 2\.7 for CUDA 12\.6 runs on no GPU above"):
        offers_from(flavors, provider.settings, provider.platform.needs)


def built_by(tool, files, dependencies=("torch",)):
    return {**package(dependencies, f'[build-system]\nrequires = ["{tool}"]'), **files}


EXTENSION = "from torch.utils.cpp_extension import CUDAExtension\nCUDAExtension('k', ['k.cu'], {})"
LINKS = "target_link_libraries(k PUBLIC CUDA::cudart CUDA::cublasLt)"
SLIM, WHOLE = "pytorch:2.10.0-cu128-cuda-12.9-mini-py312", "pytorch:2.10.0-cuda-12.8.1-py312-24.04-"


@pytest.mark.parametrize(
    ("files", "settings", "reason"),
    [
        (
            built_by("scikit-build-core", {"CMakeLists.txt": LINKS}),
            {},
            "CMakeLists.txt uses cublas",
        ),
        (built_by("cmake", {"a/b/CMakeLists.txt": "${CUDA_CUFFT_LIBRARIES}"}), {}, "uses cufft"),
        (built_by("cmake", {"cmake/torch.cmake": "find_package(Torch REQUIRED)"}), {}, "package"),
        (built_by("meson-python", {"meson.build": "modules: ['curand']"}), {}, "uses curand"),
        ({"setup.py": EXTENSION.format("libraries=['cusolver']")}, {}, "setup.py uses cusolver"),
        ({"setup.py": EXTENSION.format("extra_link_args=['-lcudnn']")}, {}, "uses cudnn"),
        ({"Makefile": "LIBS = -lcusparse"}, {"build": "make -j"}, "Makefile uses cusparse"),
        ({}, {"build": "nvcc k.cu -lcublas"}, "`build` uses cublas"),
    ],
)
def test_a_build_that_links_to_cudas_libraries_gets_the_whole_toolkit(
    project, files, settings, reason
):
    recipe = detect(project, files, **settings)
    assert WHOLE in recipe.image
    assert reason in recipe.workload.reason


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": EXTENSION.format("")},
        {"setup.py": "setup(install_requires=['nvidia-cublas-cu12'])  # cublas\n# cublas"},
        {"setup.py": "import torch; torch.backends.cudnn.version()"},
        built_by("cmake", {"CMakeLists.txt": "target_link_libraries(k CUDA::cudart)"}),
        # The install runs neither tool.
        built_by("setuptools", {"Makefile": "-lcublas", "vendor/CMakeLists.txt": LINKS}),
    ],
)
def test_other_builds_keep_the_slim_image(project, files):
    assert SLIM in detect(project, files).image


def test_a_huge_generated_build_file_is_passed_over(project):
    (project.path / "build").mkdir()
    with (project.path / "build/Makefile").open("wb") as file:
        file.truncate(1 << 27)
    assert WHOLE in detect(project, {"Makefile": "LIBS = -lcublas"}, build="make").image


@pytest.mark.parametrize(
    "files",
    [
        {**package(["torch<2.7"]), "setup.py": EXTENSION.format("")},
        {**lock("2.7.1"), "setup.py": EXTENSION.format("")},
        {**lock("2.7.1"), **package(["torch"], "[tool.uv]\nno-build-isolation-package = ['b']")},
        built_by("cmake", {"CMakeLists.txt": LINKS}, ["torch<2.7"]),
    ],
)
def test_a_build_in_the_install_that_brings_torch_gets_the_whole_toolkit(project, files):
    assert "base-image:cuda-12.8.1-cudnn-devel" in detect(project, files).image
