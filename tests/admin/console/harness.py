"""Visits to the console as a browser makes them, and its pages as a parser reads them."""

from html.parser import HTMLParser
from urllib.parse import urlencode

from tests.admin.harness import HERE, NEARBY, PASSWORD, request_bytes
from tests.admin.inspection.harness import InspectionTestCase

ORIGIN = "http://localhost:15672"


class Document(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.status, self.headers = response.status, response.headers
        self.elements = []
        """Each a tag, its attributes, and the pieces of text within it."""
        self._open = []
        self.source = response.body.decode()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes), []))
        self._open.append(self.elements[-1])
        if tag == "td":
            self.handle_data(" ")

    def handle_endtag(self, tag):
        while self._open and self._open.pop()[0] != tag:
            pass

    def handle_data(self, data):
        for _, _, pieces in self._open:
            pieces.append(data)

    def texts(self, tag):
        return [" ".join("".join(pieces).split()) for each, _, pieces in self.elements if each == tag]

    def values(self, tag, attribute):
        return [attributes.get(attribute) for each, attributes, _ in self.elements if each == tag]

    @property
    def title(self):
        return self.texts("h1")[0]

    @property
    def text(self):
        return self.texts("main")[0]

    def link(self, text):
        return self.values("a", "href")[self.texts("a").index(text)]

    def form(self, text):
        """The action of the first that has that text."""
        return next(
            to for to, each in zip(self.values("form", "action"), self.texts("form"), strict=True) if text in each
        )


class ConsoleTestCase(InspectionTestCase):
    cookie = None

    def visit(self, path, method="GET", form=None, status=200, peer=NEARBY, reached=HERE, **headers):
        fields = {"Accept": "text/html", "Cookie": self.cookie, "Origin": ORIGIN if method == "POST" else None}
        fields |= {name.replace("_", "-"): value for name, value in headers.items()}
        data = request_bytes(method, path, urlencode(form or {}).encode(), user=None, headers=fields)
        channel = self.connect(peer, reached)
        [response] = self.exchange_bytes(channel, data)
        channel.finish()
        self.assertEqual(response.status, status, response.body)
        return Document(response)

    def post(self, path, **options):
        return self.visit(path, "POST", **options)

    def act(self, path, **form):
        """Send a form, and follow the redirect to its report."""
        return self.visit(self.post(path, form=form, status=303).headers["Location"])

    def log_in(self, name, path="/login", **options):
        reply = self.post(path, form={"user": name, "password": PASSWORD}, status=303, **options)
        self.cookie = reply.headers["Set-Cookie"].partition(";")[0]
        return reply
