import os
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = os.environ.get("SECRET_KEY", "for development only")
ALLOWED_HOSTS = ["localhost"]
INSTALLED_APPS = ["orders"]
ROOT_URLCONF = "config.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "db.sqlite3",
        # In memory, SQLite fails where it would wait for another thread, such as the worker's.
        "TEST": {"NAME": BASE_DIR / "test.sqlite3"},
    }
}

CELERY_BROKER_URL = os.environ.get("CELERY_BROKER_URL", "amqp://localhost")
CELERY_BROKER_TRANSPORT_OPTIONS = {"confirm_publish": True}
