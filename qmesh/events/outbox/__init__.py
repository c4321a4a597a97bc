"""Transactional outboxes: an event is published if and only if a database transaction commits.

Publishing inserts a row in the application's own transaction. A relay sends committed rows to the bus's back end, and
deletes them once they are stored there. Import `Outbox` from the `sqlalchemy` or the `django` module.
"""
