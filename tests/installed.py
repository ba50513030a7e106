"""Installs both distributions, from wheels and from a git URL, and uses them outside the checkout.

It takes what has been committed.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
URL, RUNTIME = f"git+{ROOT.as_uri()}", "packages/runtime"
MODEL = """import onnx.parser
text = "g (float[T] x) => (float[T] y) { y = Relu(x) }"
onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), "net.onnx")"""
CALL = """import numpy as np, roulade_runtime
assert roulade_runtime.load("net.so", verify=True)(np.float32([-1, 2])).tolist() == [0, 2]"""


def run(*command, check=True):
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if check and done.returncode:
        raise SystemExit(f"{done.stdout}\nFailed: {command}")
    return done.stdout


def environment(name):
    """Gives its Python and its pip."""
    run(sys.executable, "-m", "venv", "--without-pip", name)
    python = f"{name}/bin/python"
    return python, (sys.executable, "-m", "pip", "--python", python)


def wheel_of(source, *packages):
    """It is built from the sdist, and must hold every file of its packages."""
    run("tools/bin/python", "-m", "build", "--outdir", f"dist/{source}", f"clone/{source}")
    (wheel,) = Path("dist", source).glob("*.whl")
    files = run("git", "-C", "clone", "ls-files", *packages).splitlines()
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert not (odd := held ^ {name.removeprefix(f"{RUNTIME}/") for name in files}), odd
    return wheel


def main():
    run("git", "clone", "-q", ROOT, "clone")
    run(*environment("tools")[1], "install", "build")
    wheel = wheel_of(".", "roulade", f"{RUNTIME}/roulade_runtime")
    runtime = wheel_of(RUNTIME, f"{RUNTIME}/roulade_runtime")
    assert wheel.name.split("-")[1] == runtime.name.split("-")[1], "the versions differ"

    python, pip = environment("whole")
    run(*pip, "install", URL, "onnx")
    run(python, "-c", MODEL)
    run("whole/bin/roulade", "compile", "net.onnx", "-o", "net.so", "--size", "T=9")
    run("whole/bin/roulade", "verify", "net.so")
    print(f"roulade works from {URL}")

    for k, source in enumerate([runtime, f"{URL}#subdirectory={RUNTIME}"]):
        bare, own = environment(f"bare{k}")
        run(*own, "install", source)
        found = run(*own, "list", "--format=freeze", "--disable-pip-version-check").split()
        assert [x.partition("==")[0] for x in found] == ["numpy", "roulade-runtime"], found
        run(bare, "-c", CALL)
        print(f"roulade-runtime works from {source}, with NumPy alone")

    run(*pip, "install", runtime)
    run(python, "-c", f"import roulade\n{CALL}")
    run(*pip, "uninstall", "-y", "roulade-runtime")
    assert "--force-reinstall" in run(python, "-c", "import roulade", check=False)
    run(*pip, "install", "--force-reinstall", "--no-deps", wheel)
    print("The two work together, and roulade says what to do when the other is removed")

    # PyTorch takes long to install. What is borrowed comes last on the path.
    (packages,) = Path("whole/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    print(run(python, "-I", ROOT / "examples/demo.py", "10"))
    print(f"roulade works from {wheel}")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ.pop("PYTHONPATH", None)
    os.environ["ROULADE_CACHE"] = folder
    main()
