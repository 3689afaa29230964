"""Takes the manual's picture of the report. Run it with `make picture`."""

import sys
import tempfile
from pathlib import Path

from shardsim.report import write_report
from tests.report.browser.chromium import launched
from tests.report.plans import job_plan

JOB = "gpt3-175b"
SIDE_BY_SIDE = """<body style="margin:0;display:flex">
<iframe src="report.html" style="border:0;height:100vh;flex:10"></iframe>
<iframe src="report.html" style="border:0;height:100vh;flex:9"></iframe>"""

with tempfile.TemporaryDirectory() as folder, launched() as browser:
    write_report(job_plan(JOB), Path(folder, "report.html"), JOB)
    (both := Path(folder, "both.html")).write_text(SIDE_BY_SIDE)
    page = browser.new_page(viewport={"width": 1900, "height": 1130})
    page.goto(both.as_uri())
    page.frames[2].evaluate("theme.click(); theme.blur(); scrollTo(0, timeline.offsetTop - 78)")
    page.screenshot(path=sys.argv[1])
