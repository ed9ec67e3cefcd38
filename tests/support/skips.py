"""A pytest plugin. Where DALIDET_TEST_MAY_LACK is set, a skip fails unless it is for one of the variables listed."""

import os

import pytest

HARDWARE = ("needs a GPU", "needs a machine without a GPU")


def fail_if_unexpected(report):
    may_lack = os.environ.get("DALIDET_TEST_MAY_LACK")
    if may_lack is not None and report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        if not reason.removeprefix("Skipped: ").startswith((*HARDWARE, *may_lack.split())):
            report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_unexpected((yield))
