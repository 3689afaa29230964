import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from shardsim.report import write_report

# Chromium otherwise calls home as it starts.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="session")
def browser():
    if not (path := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.exit("Install Chromium, or set CHROMIUM to its path.", returncode=2)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a plan's report offline. The test fails on any message, and on any further request."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    path, complaints = tmp_path / "report.html", []

    def opened(plan, title="job"):
        write_report(plan, path, title)
        page = context.new_page()
        page.on("console", complaints.append)
        page.on("pageerror", complaints.append)
        page.on("request", lambda one: one.url == path.as_uri() or complaints.append(one.url))
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert complaints == []
