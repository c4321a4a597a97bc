import os
from pathlib import Path

from flask import Flask, request

from qmesh.events import Event, EventBus

app = Flask(__name__)
bus = EventBus(os.environ.get("BUS_URL", "rocketmq://localhost:9876"), name="social")

POST_OWNERS = {7: "bob"}


@app.post("/posts/<int:post>/likes")
def like(post):
    if post not in POST_OWNERS:
        return "no such post\n", 404
    bus.publish(Event("like", actor=request.form["user"], owner=POST_OWNERS[post], data={"post": post}))
    return "liked\n", 202


@bus.handler("like")
def notify_owner(event):
    send_mail(event.owner, f"{event.actor} liked your post {event.data['post']}", key=event.id)


@bus.handler("like")
def notify_administrator(event):
    send_mail("admin", f"{event.actor} liked {event.owner}'s post {event.data['post']}", key=event.id)


def send_mail(to, text, key):
    """Stands in for a mail service. An event can arrive twice, so its id keeps the second mail from being a new one."""
    inbox = Path("mail", to)
    inbox.mkdir(parents=True, exist_ok=True)
    (inbox / f"{key}.txt").write_text(text + "\n")
