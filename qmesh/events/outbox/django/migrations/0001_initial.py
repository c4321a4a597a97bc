from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("bus", models.CharField(max_length=64)),
                ("type", models.CharField(max_length=200)),
                ("key", models.CharField(max_length=255, null=True)),
                ("body", models.BinaryField()),
                ("due", models.FloatField(null=True)),
            ],
            options={
                "db_table": "qmesh_outbox",
                "indexes": [models.Index(fields=["bus", "id"], name="qmesh_outbox_bus_id")],
            },
        ),
    )
