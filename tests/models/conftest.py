import pytest


@pytest.fixture(autouse=True)
def reference_scan(monkeypatch):
    """Equations are compared in float64, which only the reference computes in."""
    monkeypatch.setenv("BRAINSCALE_SCAN", "reference")
