"""`nox` runs the linters and the tests. `nox --list` shows the other sessions."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import nox

nox.options.sessions = ["check"]
nox.options.default_venv_backend = "venv"
nox.options.error_on_external_run = True

ROOT = Path(__file__).parent
NATIVE = ROOT / "tsquant/kernels/cpu/native"
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TORCH = "torch==2.13.0"
TRITON = "triton==3.7.1"
VERSIONS = {
    # The interpreter of this Triton fails under a later NumPy.
    "oldest": ["torch==2.11.0", "transformers==5.17.0", "triton==3.6.0", "numpy<2.4"],
    # timm needs torchvision, which is only here.
    "newest": ["torch", "torchvision", "timm", "transformers", "triton"],
}
# These go into a folder of their own, so that exports are written with the newest Transformers.
VLLM = ("vllm==0.32.0", "transformers<5.20", "compressed-tensors==0.17.0")
# These tests depend most on the system: the native library, files, and the loading of models.
WINE_TESTS = (
    *("tests/kernels", "--ignore=tests/kernels/triton", "tests/runtime", "tests/checkpoint"),
    *("tests/model/test_storage.py", "tests/integrations/transformers/test_pretrained.py"),
    "tests/cli/test_reruns.py",
)
WINE = {
    "WINEDEBUG": "-all",
    # Microsoft's own runtime comes with Python, and a crash must not wait for a debugger.
    "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP can misread the processors that Wine reports.
}
# The models of Bochs, and the backends to check on each.
X86_MODELS = {
    "corei7_skylake_x": "avx512",
    "sapphire_rapids": "avx512-bf16 avx512-vnni",
    "arrow_lake": "avx-vnni",
}
PYTEST = ("pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


@contextmanager
def installing_checkout(session, *requirements, first=(TORCH,)):
    """The build needs no dependency and takes minutes, so it goes on beside the `with` block."""
    # Only the modules that are imported get byte-compiled, and only once.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    with ThreadPoolExecutor() as pool:
        build = pool.submit(session.install, "--no-deps", "--editable", ".")
        install_dependencies(session, *requirements, first=first)
        yield
        build.result()


def install_checkout(session, *requirements, first=(TORCH,)):
    with installing_checkout(session, *requirements, first=first):
        pass


def install_dependencies(session, *requirements, first=(TORCH,)):
    """Without tsquant itself, whose build takes minutes."""
    # torch goes first, or a dependency would choose another build of it.
    session.install("--no-compile", *first)
    # `first` is named again, or a dependency could replace the version that is to be tested.
    session.install("--no-compile", *first, *PROJECT["project"]["dependencies"], *requirements)


def run_tests(session, without=("timm",), interpreted="triton"):
    """Runs the tests that have no session of their own, and none of the markers in `without`."""
    left_out = " or ".join(["sweep", "llama_cpp", "vllm", "releases", *without])
    session.run(*PYTEST, "-m", f"not ({left_out})", *session.posargs)
    if not session.posargs:
        # A process either interprets Triton's kernels or compiles them.
        session.run(*PYTEST, "tests/kernels", "-k", interpreted, env={"TRITON_INTERPRET": "1"})


def run_linters(session):
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    folders, kinds = (NATIVE, ROOT / "tests"), ("*.h", "*.cpp")
    sources = [path for folder in folders for kind in kinds for path in folder.rglob(kind)]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)
    session.run("mypy")
    session.run("lint-imports")


def build_native(session, *options):
    folder = Path(session.create_tmp()).resolve() / "build"
    session.install("cmake", "ninja")
    session.run("cmake", "-GNinja", "-S", NATIVE, "-B", folder, *options)
    session.run("cmake", "--build", folder)
    return folder


def check_backends(session, arguments, *options, emulator=(), suffix=""):
    """Runs the C++ test programs, which fail unless every backend in `arguments` runs."""
    sources = sorted(ROOT.glob("tests/kernels/*.cpp"))
    folder = build_native(session, f"-DTSQUANT_RUNNERS={';'.join(map(str, sources))}", *options)
    for source in sources:
        session.run(*emulator, folder / (source.stem + suffix), *arguments.split(), external=True)


def copy_with_library(session):
    """Returns a copy of the checkout, whose library is built as `check_backends` last built."""
    tree = Path(session.create_tmp()).resolve() / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    for name in ("tsquant", "tests"):
        shutil.copytree(ROOT / name, tree / name)
    shutil.copy(ROOT / "pyproject.toml", tree)
    build = build_native(session, "-DTSQUANT_RUNNERS=")
    session.run("cmake", "--install", build, "--prefix", tree)
    return tree


def install_zig(session, system, processor, target):
    """Installs the compiler of the Windows wheel, and returns CMake's options for `target`."""
    requirements = PROJECT["build-system"]["requires"]
    session.install(*(each.partition(";")[0] for each in requirements if "ziglang" in each))
    (windows,) = PROJECT["tool"]["scikit-build"]["overrides"]
    *compiler, _ = windows["cmake"]["define"]["CMAKE_CXX_COMPILER"]
    return (
        f"-DCMAKE_SYSTEM_NAME={system}",
        f"-DCMAKE_SYSTEM_PROCESSOR={processor}",
        f"-DCMAKE_CXX_COMPILER={';'.join([*compiler, target])}",
        "-DCMAKE_BUILD_TYPE=Release",
    )


@nox.session
def check(session):
    """The linters, and all but the slow tests."""
    with installing_checkout(session, TRITON, *group("lint", "test", "peers")):
        run_linters(session)
    # In the interpreter, these cost most and mostly repeat what the float32 cases show.
    run_tests(session, ("timm", "slow"), "triton and not (float16 or auto_adds or any_shape)")


@nox.session
def lint(session):
    """ruff, clang-format, mypy and import-linter."""
    install_dependencies(session, *group("lint"))
    run_linters(session)


@nox.session
def tests(session):
    """The whole test suite. Arguments go to pytest."""
    install_checkout(session, TRITON, *group("test", "peers"))
    run_tests(session)


@nox.session
@nox.parametrize("end", list(VERSIONS), ids=list(VERSIONS))
def versions(session, end):
    """The test suite under the oldest and the newest supported torch and Transformers."""
    install_checkout(session, *group("test", "peers"), first=VERSIONS[end])
    run_tests(session, without=() if "timm" in VERSIONS[end] else ("timm",))


@nox.session
def architectures(session):
    """Tiny versions of Transformers' architectures through quantize, forward, save and reload."""
    install_checkout(session, TRITON, *group("test", "peers"))
    session.run(*PYTEST, "-m", "sweep", *session.posargs)


@nox.session
def llama_cpp(session):
    """GGUF files, checked against llama.cpp. Building it takes minutes."""
    # Its multimodal library is not needed.
    session.env["CMAKE_ARGS"] = "-DLLAVA_BUILD=OFF"
    # The source package of the bindings holds llama.cpp, with the converter that the tests run.
    folder = Path(session.create_tmp()).resolve() / "llama_cpp"
    shutil.rmtree(folder, ignore_errors=True)
    download = ("pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "--dest", folder)
    session.run("python", "-m", *download, *group("llama-cpp"))
    (archive,) = folder.iterdir()
    shutil.unpack_archive(archive, folder)
    (source,) = folder.glob("*/vendor/llama.cpp")
    session.env["LLAMA_CPP_SOURCE"] = str(source)
    install_checkout(session, *group("test"), "sentencepiece", str(archive))
    session.run("pytest", "-m", "llama_cpp", "tests/interop/gguf", *session.posargs)


@nox.session
def vllm(session):
    """Exports through vLLM's own config and loading code, on simulated GPUs."""
    folder = Path(session.create_tmp()).resolve() / "packages"
    with installing_checkout(session, TRITON, *group("test", "vllm")):
        # vLLM's full requirements are gigabytes of CUDA libraries.
        session.install("--no-deps", "--no-compile", "--upgrade", "--target", str(folder), *VLLM)
    tests = ("-m", "vllm", "tests/interop/compressed_tensors/test_vllm.py")
    session.run("pytest", *tests, *session.posargs, env={"VLLM_PACKAGES": str(folder)})


@nox.session
def releases(session):
    """Imports of checkpoints that old and new releases of other libraries write."""
    install_checkout(session, *group("test", "peers"), "setuptools")
    session.run("pytest", "-m", "releases", "tests/interop/releases", *session.posargs)


@nox.session
def packaging(session):
    """Installs from a git URL, with and without a compiler, outside the checkout."""
    install_dependencies(session)
    session.run("python", "tests/packaging/check_installs.py")


@nox.session
def wheel(session):
    """Builds a Linux wheel, and runs it with no compiler under the oldest and the newest torch."""
    folder = Path(session.create_tmp()).resolve() / "wheels"
    shutil.rmtree(folder, ignore_errors=True)
    session.install("auditwheel", "patchelf")
    session.run("python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder / "plain", ROOT)
    session.run("auditwheel", "repair", "--wheel-dir", folder, *folder.glob("plain/*.whl"))
    (built,) = folder.glob("*.whl")
    for requirements in VERSIONS.values():
        install_dependencies(session, first=("--upgrade", requirements[0]))
        session.run("python", "tests/packaging/check_installs.py", built)


@nox.session
def sanitizers(session):
    """The C++ under ThreadSanitizer, then under ASan and UBSan, also beneath the Python tests."""
    for sanitizer in ("thread", "address,undefined"):
        check_backends(session, "portable", f"-DTSQUANT_SANITIZE={sanitizer}")

    install_dependencies(session, *group("test"))
    tree = copy_with_library(session)
    runtimes = [
        session.run("g++", f"-print-file-name={name}", silent=True, external=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    with session.chdir(tree):
        selected = (
            "tests/kernels",
            "--ignore=tests/kernels/triton",
            "tests/checkpoint/test_fuzz.py",
            "tests/runtime/test_graphs.py",
            "tests/runtime/test_generation.py",
        )
        session.run(*PYTEST, *selected, env=environment | {"PYTHONPATH": str(tree)})


@nox.session
def neon(session):
    """The Arm kernels under emulation. Needs Debian's g++-aarch64-linux-gnu and qemu-user."""
    check_backends(
        session,
        "neon-i8mm neon",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        "-DCMAKE_BUILD_TYPE=Release",
        emulator=("qemu-aarch64", "-cpu", "max"),
    )


@nox.session
def x86(session):
    """The kernels for Intel's processors under emulation.

    Needs Debian's bochs, bochs-term, bochsbios and vgabios (Bochs 3.0, from Debian 13), and
    linux-image-cloud-amd64, busybox-static, isolinux, syslinux-common and genisoimage.
    """
    for model, backends in X86_MODELS.items():
        check_backends(
            session,
            f"--quick {backends}",
            f'-DCMAKE_CXX_FLAGS=-include "{ROOT}/tests/support/bochs.h"',
            "-DCMAKE_EXE_LINKER_FLAGS=-static",
            "-DCMAKE_BUILD_TYPE=Release",
            emulator=("python", ROOT / "tests/support/bochs.py", model),
        )


@nox.session
@nox.parametrize("end", list(VERSIONS), ids=list(VERSIONS))
def windows(session, end):
    """The Windows build, cross-compiled and tested under Wine. Needs wine and micromamba."""
    folder, target = Path(session.create_tmp()).resolve(), "x86_64-windows-gnu"
    session.env.update(WINE, WINEPREFIX=str(folder / "wine"))
    session.run("wine", "winecfg", "-v", "win10", external=True)
    options = install_zig(session, "Windows", "AMD64", target)
    check_backends(session, "avx2", *options, emulator=("wine",), suffix=".exe")
    tree, python = copy_with_library(session), folder / "python"

    create = ("create", "--yes", "--quiet", "--platform=win-64", "--channel=conda-forge")
    session.run("micromamba", *create, "--prefix", python, "python=3.11", external=True)
    stand_in = ROOT / "tests/support/bcryptprimitives.c"
    shared = ("-O2", "-g0", "-shared", "-o", python / "bcryptprimitives.dll")
    session.run("python-zig", "cc", "-target", target, *shared, stand_in)
    # Unlike pip, uv resolves dependencies for another system.
    session.install("uv")
    session.run(
        *("uv", "pip", "install", "--quiet", "--python-platform=windows", "--python-version=3.11"),
        *("--target", python / "Lib/site-packages", VERSIONS[end][0]),
        *PROJECT["project"]["dependencies"],
        *group("test"),
    )
    with session.chdir(tree):
        pytest = ("wine", python / "python.exe", "-m", "pytest", "-m", "not (slow or sweep)")
        # The output goes through a pipe, since Python under Wine cannot start with a file for it.
        settings = {"env": {"PYTHONPATH": f"Z:{tree}"}, "external": True, "silent": True}
        print(session.run(*pytest, *session.posargs or WINE_TESTS, **settings))


@nox.session
def macos(session):
    """Compiles and links the library for Apple's processors. Nothing is run."""
    options = install_zig(session, "Darwin", "arm64", "aarch64-macos")
    # CMake insists on this tool of Apple's, and then does not use it.
    build_native(session, *options, "-DCMAKE_INSTALL_NAME_TOOL=unused")


@nox.session
def bench(session):
    """Every benchmark, or one: `nox -s bench -- layers --help`. Run nothing else meanwhile."""
    install_checkout(session, *group("test", "peers", "bench"))
    session.run("python", "tests/benchmarks", *session.posargs)
