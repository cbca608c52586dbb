"""A pytest plugin that notes each test that passes, and leaves it out of the next run."""

import os
from pathlib import Path

VARIABLE = "TSQUANT_PASSED_TESTS"


def pytest_collection_modifyitems(items):
    passed = set(Path(os.environ[VARIABLE]).read_text().splitlines())
    items[:] = [each for each in items if each.nodeid not in passed]


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ[VARIABLE], "a") as file:
            print(report.nodeid, file=file)
