"""Installs tsquant as users do, and runs it away from the checkout. See `nox -s packaging`.

The interpreter that runs this has tsquant's dependencies, but not tsquant.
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

USE = """
import torch, tsquant
layer, input = torch.nn.Linear(64, 64), torch.randn(3, 64)
expected = layer(input)
tsquant.quantize_(layer)
assert torch.allclose(layer(input), expected, atol=0.05)
assert "site-packages" in tsquant.__file__
print(layer.weight.kernel)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def check(title, source, environment, is_native):
    run(*PIP, "install", "--no-deps", "--no-cache-dir", source, env=environment)
    try:
        use = run(sys.executable, "-c", USE, env=environment)
        assert use.stdout.startswith("cpu-" if is_native else "reference"), use.stdout
        assert use.stderr.count("C++ compiler") == (not is_native), use.stderr
        assert "Speedup" in run(PROGRAMS / "tsquant", "bench", "256x256", env=environment).stdout
    finally:
        run(*PIP, "uninstall", "--yes", "tsquant")
    print(f"{title}: runs on {use.stdout.strip()}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        url = f"git+{ROOT.as_uri()}"
        check("from a git URL", url, os.environ, is_native=True)
        run(*PIP, "wheel", "--no-deps", "--no-cache-dir", ROOT)
        (wheel,) = Path().glob("tsquant-*-py3-none-*.whl")
        check("from a wheel, without a compiler", wheel, NO_COMPILER, is_native=True)
        # The build still needs CMake's usual tools, so only the compiler is taken away.
        building = os.environ | {"CXX": "no-such-compiler"}
        check("from source, without a compiler", url, building, is_native=False)


if __name__ == "__main__":
    main()
