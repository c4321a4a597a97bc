from celery import current_app, shared_task
from django.core.mail import send_mail

from orders.models import Order


@shared_task(autoretry_for=[ConnectionError], default_retry_delay=600, max_retries=3)
def send_confirmation(order_id):
    order = Order.objects.get(id=order_id)
    send_mail(f"Order {order.id}", "Thank you for your order.", "shop@example.com", [order.email])


@shared_task
def cancel_if_unpaid(order_id):
    Order.objects.filter(id=order_id, status=Order.Status.PLACED).update(status=Order.Status.CANCELLED)


def reserve_stock(order_id):
    """The warehouse is another service, with a queue of its own."""
    with current_app.producer_or_acquire() as producer:
        producer.publish({"order": order_id}, exchange="warehouse", routing_key="reserve", retry=True)
