import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """The command that runs a Windows program. $WINEPREFIX spares the set-up of a new prefix."""
    prefix = os.getenv("WINEPREFIX") or tmp_path_factory.mktemp("wine")
    settings = "env", f"WINEPREFIX={prefix}", "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml="
    # The server outlives a program, and would hold the pipes of the first one open.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([*settings, "wineboot", "--init"], timeout=600, check=True, **quiet)
    yield *settings, "wine"
    if not os.getenv("WINEPREFIX"):
        subprocess.run([*settings, "wineserver", "--kill"], timeout=60, **quiet)
