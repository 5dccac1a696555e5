import pytest

from waypost._runs.calls import settle


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(settle, "_FIRST_BACKOFF_SECONDS", 0.001)
