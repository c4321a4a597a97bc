import pytest
from celery.contrib.testing.worker import start_worker
from config import celery_app

from qmesh.testing import shared_broker


@pytest.fixture(scope="session")
def worker(django_db_setup):
    with start_worker(celery_app, perform_ping_check=False, use_eventloop=False) as worker:
        shared_broker().attach_celery_worker(worker)
        yield worker


@pytest.fixture
def broker(worker, transactional_db, qmesh_shared_broker):
    """The worker has its own database connection, so a test must really commit. Tasks end before tables are emptied."""
    return qmesh_shared_broker
