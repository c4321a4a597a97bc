from django.apps import AppConfig


class OutboxConfig(AppConfig):
    name = "qmesh.events.outbox.django"
    label = "qmesh_outbox"
    verbose_name = "qmesh outbox"
