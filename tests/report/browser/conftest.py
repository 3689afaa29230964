import pytest

from shardsim.report import write_report
from tests.report.browser.chromium import launched


@pytest.fixture(scope="session")
def browser():
    with launched() as browser:
        yield browser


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
