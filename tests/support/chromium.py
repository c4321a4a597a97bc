"""Headless Chromium, driven by Playwright."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.processes import LOOPBACK, require_tool

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    f"--host-resolver-rules=MAP *.example {LOOPBACK}",
]


@contextlib.contextmanager
def chromium():
    """A browser that makes no requests of its own, and finds every name under `.example` on loopback."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=require_tool("chromium", "chromium"), args=_FLAGS) as browser,
    ):
        yield browser
