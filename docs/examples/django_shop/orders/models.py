from django.db import models


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        PAID = "paid"
        CANCELLED = "cancelled"

    email = models.EmailField()
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)
