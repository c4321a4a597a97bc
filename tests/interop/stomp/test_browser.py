"""What a page in a real browser may do with a broker on the same machine."""

import sys

from tests.support.chromium import chromium
from tests.support.processes import LOOPBACK, ServerProcess, free_port
from tests.support.server import QmeshProcess

CONNECT = """url => new Promise(resolve => {
    const socket = new WebSocket(url, ["v12.stomp"]);
    socket.onopen = () => socket.send("CONNECT\\naccept-version:1.2\\nlogin:guest\\npasscode:guest\\n\\n\\0");
    socket.onmessage = event => resolve(event.data);
    socket.onerror = () => resolve("no WebSocket");
})"""


def test_only_a_listed_page_may_be_guest(tmp_path):
    port, page_port = free_port(), free_port()
    (tmp_path / "index.html").write_text("<p>A page")
    listed, other = f"http://localhost:{page_port}", f"http://{LOOPBACK}:{page_port}"
    pages = [sys.executable, "-m", "http.server", "--bind", LOOPBACK, "--directory", tmp_path, page_port]
    with (
        QmeshProcess(f"--stomp={port}", f"--stomp-origins={listed}"),
        ServerProcess(pages, ports=[page_port]),
        chromium() as browser,
    ):
        page, answers = browser.new_page(), []
        for origin in listed, other:
            page.goto(origin)
            answers.append(page.evaluate(CONNECT, f"ws://{LOOPBACK}:{port}/ws"))
    assert answers[0].startswith("CONNECTED\n")
    assert answers[1].startswith("ERROR\n")
    assert f"a web page at '{other}' needs the password" in answers[1]
