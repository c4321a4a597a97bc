from django.db import transaction
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from orders import tasks
from orders.models import Order


@require_POST
@transaction.atomic
def place(request):
    order = Order.objects.create(email=request.POST["email"])
    tasks.send_confirmation.delay_on_commit(order.id)
    tasks.cancel_if_unpaid.apply_async_on_commit([order.id], countdown=24 * 3600)
    transaction.on_commit(lambda: tasks.reserve_stock(order.id))
    return JsonResponse({"id": order.id}, status=201)


@require_POST
def pay(request, order_id):
    paid = Order.objects.filter(id=order_id, status=Order.Status.PLACED).update(status=Order.Status.PAID)
    return JsonResponse({"paid": bool(paid)}, status=200 if paid else 409)
