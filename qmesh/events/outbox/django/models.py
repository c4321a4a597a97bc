from django.db import models

from qmesh.events.event import KEY_LENGTH_MAX
from qmesh.events.outbox.rows import TABLE


class OutboxEvent(models.Model):
    id = models.BigAutoField(primary_key=True)
    bus = models.CharField(max_length=64)
    type = models.CharField(max_length=200)
    key = models.CharField(max_length=KEY_LENGTH_MAX, null=True)
    body = models.BinaryField()
    due = models.FloatField(null=True)

    class Meta:
        db_table = TABLE
        indexes = (models.Index(fields=["bus", "id"], name=f"{TABLE}_bus_id"),)
