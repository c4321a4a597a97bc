import os
from pathlib import Path

os.environ["BUS_URL"] = "vm://social?data=memory"

from app import app, bus


def test_like_notifies_the_owner():
    app.test_client().post("/posts/7/likes", data={"user": "ann"})
    bus.drain()
    assert "ann liked your post 7\n" in [mail.read_text() for mail in Path("mail/bob").iterdir()]
