"""A browser's tab on the console, used as an operator would use it."""

from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.support.processes import PATIENCE

PHONE = {"width": 320, "height": 640}
PASSWORD = "correct horse"
MARKUP = '"><img src=/planted><marquee>/../%41</title>'
ODD_NAME = f"{MARKUP}\u202eשלם{'w' * 150}"
ODD_NAME_SHOWN = ODD_NAME.replace("\u202e", r"\u202e")

expect.set_options(timeout=PATIENCE * 1000)


class Tab:
    def __init__(self, page):
        self.page = page
        self.main = page.locator("main")

    def close(self):
        """Call it before the server stops, or a live page complains that it can't reload."""
        self.page.context.close()

    def check(self, title):
        """The page has that title, its styles, no element from a client, and nothing past the edge."""
        page = self.page
        expect(page.locator("h1")).to_have_text(title)
        expect(self.main).to_have_css("display", "flex")
        if page.locator(".dot.on").count() or (urlsplit(page.url).path in ("/", "/queue") and "live=" not in page.url):
            self._pause()
        assert page.title() == f"{page.locator('h1').inner_text()} · qmesh"
        assert page.locator("main img, marquee, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"], title

    def _pause(self):
        if self.page.locator(".outside").count() == 0:
            self.page.get_by_role("link", name="Live · Pause").click()
            expect(self.page.get_by_role("link", name="Go live")).to_be_visible()
            self.page.wait_for_load_state()

    def open(self, path, title):
        self.page.goto(path)
        self.check(title)

    def follow(self, link, title=None):
        with self.page.expect_navigation():
            self.page.get_by_role("link", name=link, exact=True).first.click()
        self.check(title or link)

    def fill(self, **fields):
        """By their names. True ticks a box."""
        for name, value in fields.items():
            field = self.page.locator(f"[name={name}]")
            if isinstance(value, bool):
                field.set_checked(value)
            elif field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(value)
            else:
                field.fill(value)

    def press(self, button, title):
        with self.page.expect_navigation():
            self.page.get_by_role("button", name=button, exact=True).click()
        self.check(title)

    def press_twice(self, button, title, between):
        """A double click on a network so slow that both reach the broker. `between` runs after the first has left."""
        page, network = self.page, self.page.context.new_cdp_session(self.page)
        target = page.get_by_role("button", name=button, exact=True)
        target.scroll_into_view_if_needed()
        box = target.bounding_box()

        def delay(seconds):
            speeds = {"downloadThroughput": -1, "uploadThroughput": -1}
            network.send("Network.emulateNetworkConditions", {"offline": False, "latency": seconds * 1000, **speeds})

        def click():
            with page.expect_request(lambda request: request.method == "POST"):
                page.mouse.click(box["x"] + 5, box["y"] + 5)

        network.send("Network.enable")
        delay(PATIENCE)
        click()
        between()
        click()
        delay(0)
        self.check(title)

    def go_back_and_reload(self, title):
        """From the report of an action: reload it, go back to the form and reload that, and come forward again."""
        self.page.reload()
        self.check(title)
        self.page.go_back()
        self.page.reload()
        self.page.go_forward()
        self.check(title)

    def log_in(self, user, title):
        self.fill(user=user, password=PASSWORD)
        self.press("Log in", title)

    def search(self, text, button="Filter"):
        self.page.get_by_role("searchbox").fill(text)
        self.press(button, self.page.locator("h1").inner_text())

    def trace(self, key):
        """For each copy, the newest first, its lines that say what became of it."""
        self.open("/trace", "Trace")
        self.search(key, "Trace")
        return [" ".join(text.split()) for text in self.page.locator(".message-status ul").all_inner_texts()]

    def column(self, label):
        return [" ".join(text.split()) for text in self.page.locator(f'[data-label="{label}"]').all_inner_texts()]

    def names(self):
        """The first link of each row."""
        return self.page.locator("tbody td:first-child > a:first-child").all_inner_texts()

    def tile(self, label):
        return self.page.locator(f'.tiles dt:text-is("{label}") + dd').inner_text()

    def bodies(self):
        return self.page.locator(".message pre").all_inner_texts()

    def offers(self):
        """The actions that the page leads to. Their labels end in an ellipsis."""
        return sorted({text for text in self.main.locator("a, summary").all_inner_texts() if text.endswith("…")})
