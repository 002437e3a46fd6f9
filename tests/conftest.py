import os

import pytest
from hypothesis import HealthCheck, settings

from tests import guard

ISOLATED = guard.install()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

FOREIGN = ("AMLDASK_", "AMLHPC_", "AZURE", "ARM_", "CI_", "DASK_", "MSI_", "SUBSCRIPTION", "APPSETTING_", "XDG_")


@pytest.fixture(autouse=True)
def private_machine(tmp_path, monkeypatch):
    """Gives each test its own home, state and folder, and fails it if anything tried to dial out."""
    for name in list(os.environ):
        if name.startswith(FOREIGN):
            monkeypatch.delenv(name)
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AMLDASK_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GUARD_LOG", str(refusals := tmp_path / "refused.log"))
    monkeypatch.chdir(tmp_path / "work")
    yield
    assert not refusals.exists(), refusals.read_text()
