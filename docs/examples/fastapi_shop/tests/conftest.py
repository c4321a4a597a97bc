import os
import tempfile
from unittest.mock import AsyncMock

import pytest
from httpx import ASGITransport, AsyncClient

# Each xdist worker imports this file, and so gets a database of its own.
folder = tempfile.TemporaryDirectory()
os.environ["DATABASE_URL"] = f"sqlite+aiosqlite:///{folder.name}/test.db"

from app import mail, worker  # noqa: E402
from app.database import Base, engine  # noqa: E402
from app.main import app  # noqa: E402


def pytest_unconfigure():
    folder.cleanup()


@pytest.fixture
async def database():
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.drop_all)
        await connection.run_sync(Base.metadata.create_all)
    yield
    await engine.dispose()


@pytest.fixture
async def client(database):
    async with AsyncClient(transport=ASGITransport(app), base_url="http://shop") as client:
        yield client


@pytest.fixture
def send_mail(monkeypatch):
    monkeypatch.setattr(mail, "send", AsyncMock())
    return mail.send


@pytest.fixture
async def bus(database, send_mail, qmesh_shared_broker):
    """Runs the relay and the handlers, on the test's own loop."""
    async with worker.bus:
        yield worker.bus
