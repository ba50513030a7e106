"""Installs Roulade from a wheel and from a git URL, and runs the demo away from the checkout."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, folder):
    subprocess.run(command, cwd=folder, check=True)


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    run("git", "clone", "-q", ROOT, "clone", folder=folder)
    run(sys.executable, "-m", "venv", "venv", folder=folder)
    python, pip = folder / "venv/bin/python", folder / "venv/bin/pip"
    run(pip, "wheel", "-q", "--no-deps", "./clone", folder=folder)
    run(pip, "install", "-q", "torch==2.13.0", folder=folder)
    for source in *folder.glob("roulade-*.whl"), f"git+{ROOT.as_uri()}":
        run(pip, "install", "-q", source, folder=folder)
        run(
            "env",
            f"ROULADE_CACHE={folder}",
            python,
            "-I",
            ROOT / "examples/demo.py",
            "10",
            folder=folder,
        )
        run(pip, "uninstall", "-qy", "roulade", folder=folder)
        print(f"Works when installed from {source}")
