"""One small application on each library, behind the same few calls. It stores numbers, and publishes each of them."""

import asyncio
import contextlib
import uuid

import django
import sqlalchemy as sa
from django.conf import settings
from django.core.management import call_command
from django.db import connections, transaction
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from qmesh.events import Event
from qmesh.events.outbox import django as django_outbox
from qmesh.events.outbox import sqlalchemy as sqlalchemy_outbox

CREATE = "CREATE TABLE numbers (n BIGINT)"


class Rollback(Exception):
    """Ends a transaction or a savepoint, and goes no further."""


class App:
    def add(self, number, **options):
        self.execute(f"INSERT INTO numbers VALUES ({number})")
        return self.publish(Event("added", data=number), **options)


class SQLAlchemyApp(App):
    def __init__(self, bus, url):
        self.engine, self.metadata = sa.create_engine(url), sa.MetaData()
        self.outbox = sqlalchemy_outbox.Outbox(bus, self.engine, self.metadata)
        self.session = Session(self.engine)

    def create_tables(self):
        self.metadata.create_all(self.engine)
        with self.transaction():
            self.execute(CREATE)

    @contextlib.contextmanager
    def transaction(self):
        begin = self.session.begin_nested if self.session.in_transaction() else self.session.begin
        with contextlib.suppress(Rollback), begin():
            yield

    def execute(self, statement):
        self.session.execute(sa.text(statement))

    def publish(self, event, **options):
        return self.outbox.publish(self.session, event, **options)

    def close(self):
        self.session.close()
        self.engine.dispose()


class AsyncioApp(App):
    def __init__(self, bus, url):
        url = url.replace("sqlite:", "sqlite+aiosqlite:").replace("+psycopg", "+asyncpg")
        self.engine, self.metadata = create_async_engine(url), sa.MetaData()
        self.outbox = sqlalchemy_outbox.Outbox(bus, self.engine, self.metadata)
        self.session = AsyncSession(self.engine)
        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete

    def create_tables(self):
        with self.transaction():
            self.run(self.session.run_sync(lambda session: self.metadata.create_all(session.connection())))
            self.execute(CREATE)

    @contextlib.contextmanager
    def transaction(self):
        begun = self.run((self.session.begin_nested if self.session.in_transaction() else self.session.begin)().start())
        try:
            yield
        except Rollback:
            self.run(begun.rollback())
        else:
            self.run(begun.commit())

    def execute(self, statement):
        self.run(self.session.execute(sa.text(statement)))

    def publish(self, event, **options):
        return self.run(self.outbox.publish_async(self.session, event, **options))

    def close(self):
        self.run(self.session.close())
        self.run(self.engine.dispose())
        self.loop.close()


class DjangoApp(App):
    """Django's settings are global, so each of these adds a database alias of its own."""

    def __init__(self, bus, url):
        if not settings.configured:
            settings.configure(INSTALLED_APPS=["qmesh.events.outbox.django"])
            django.setup()
        url, self.alias = sa.make_url(url), uuid.uuid4().hex
        engine = "django.db.backends." + url.get_backend_name().replace("sqlite", "sqlite3")
        database = {"ENGINE": engine, "NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
        connections.settings[self.alias] = connections.configure_settings({"default": database})["default"]
        self.outbox = django_outbox.Outbox(bus, using=self.alias)
        self.publish = self.outbox.publish

    def create_tables(self):
        call_command("migrate", database=self.alias, verbosity=0)
        self.execute(CREATE)

    @contextlib.contextmanager
    def transaction(self):
        with contextlib.suppress(Rollback), transaction.atomic(self.alias):
            yield

    def execute(self, statement):
        with connections[self.alias].cursor() as cursor:
            cursor.execute(statement)

    def close(self):
        connections[self.alias].close()


APPS = {"sqlalchemy": SQLAlchemyApp, "asyncio": AsyncioApp, "django": DjangoApp}


def column(url, query):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.scalars(sa.text(query)).all()
