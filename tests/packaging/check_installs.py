"""Installs tsquant as users do, and runs it away from the checkout. See `nox -s packaging`.

The interpreter that runs this has tsquant's dependencies, but not tsquant. Given the path of a
wheel, it checks only that wheel. See `nox -s wheel`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet")
PROGRAMS = Path(sys.executable).parent
NO_COMPILER = os.environ | {"PATH": str(PROGRAMS), "CXX": "no-such-compiler"}
USE = Path(__file__).resolve().with_name("use.py")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def check(title, source, environment, is_native):
    run(*PIP, "install", "--no-deps", "--no-cache-dir", source, env=environment)
    try:
        use = run(sys.executable, USE, "native" if is_native else "reference", env=environment)
        assert use.stderr.count("C++ compiler") == (not is_native), use.stderr
        assert "Speedup" in run(PROGRAMS / "tsquant", "bench", "256x256", env=environment).stdout
    finally:
        run(*PIP, "uninstall", "--yes", "tsquant")
    print(f"{title}: runs on {use.stdout.strip()}")


def check_sources():
    url = f"git+{ROOT.as_uri()}"
    check("from a git URL", url, os.environ, is_native=True)
    # The build still needs CMake's usual tools, so only the compiler is taken away.
    building = os.environ | {"CXX": "no-such-compiler"}
    check("from source, without a compiler", url, building, is_native=False)


def check_wheel(wheel):
    assert wheel.match("tsquant-*-py3-none-*.whl"), wheel
    check(f"from {wheel.name}, without a compiler", wheel, NO_COMPILER, is_native=True)


def main():
    wheel = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        check_wheel(wheel) if wheel else check_sources()


if __name__ == "__main__":
    main()
