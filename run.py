"""Set up `.venv` beside this file, then run the demo or the tests. Further arguments go to pytest."""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
WINDOWS = sys.platform == "win32"
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if WINDOWS else "bin/python")
COMMANDS = {
    "demo": ["examples/quantize_dit.py"],
    "test": ["-m", "pytest", "-n", "auto", "--maxprocesses", "8"],
}


def python(*arguments):
    if code := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(code)


def install(extra):
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=not WINDOWS)
    print("Installing into .venv; the first time takes a few minutes.", flush=True)
    if WINDOWS or Path("/dev/kfd").exists():
        # PyPI's torch has no GPU support on Windows, nor for AMD. uv picks the build for the card.
        python("-m", "pip", "install", "--quiet", "uv")
        python(
            "-m", "uv", "pip", "install", "--quiet", "--python", PYTHON, "--torch-backend=auto", "torch>=2.11"
        )
    python("-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    options, rest = parser.parse_known_args()
    install(options.command)
    python(*COMMANDS[options.command], *rest)
