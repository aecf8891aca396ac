import pytest


@pytest.fixture(autouse=True)
def home():
    """The core has no clock, file or driver, so its tests look for no device."""
