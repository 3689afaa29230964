from html import escape

from shardsim.files.units import duration, size
from tests.report.plans import MARKUP, awkward_plan, job_plan


def test_a_plan_shows_its_summary():
    plan = job_plan("lenet", "parallel.memory_limit=64KiB")
    estimate, summary = plan.to_dict()["estimate"], plan._repr_html_().partition("<details>")[0]
    for shown in summary, repr(plan):
        assert duration(estimate["step_seconds"]) in shown and size(estimate["peak_bytes"]) in shown
        assert "does not fit in 64.0 kib" in shown.lower()
        assert "fc2.matmul" not in shown


def test_names_stay_text():
    html = awkward_plan()._repr_html_()
    assert escape(MARKUP) in html and MARKUP not in html
