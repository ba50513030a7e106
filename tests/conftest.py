import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test reads the user's records, or another test's."""
    monkeypatch.setenv("ROULADE_CACHE", str(tmp_path_factory.mktemp("cache")))
