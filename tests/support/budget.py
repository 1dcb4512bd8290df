"""A pytest plugin for `make gpu`: run a share of the tests until a given time, and log how each has fared."""

import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="K/N: every Nth test from number K")
    parser.addoption("--until", type=float, default=float("inf"), help="seconds since the epoch")
    parser.addoption("--outcomes", help="a file of lines. A test's last line stands, even after a crash")


def pytest_configure(config):
    config.pluginmanager.register(Budget(config.option))


class Budget:
    def __init__(self, options):
        self._options, self._outcomes = options, {}

    def _log(self, outcome, *tests):
        with open(self._options.outcomes, "a", encoding="utf-8") as file:
            file.writelines(f"{test}\t{outcome}\n" for test in tests)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Of the slow tests, only whole cells are worth a GPU's time."""
        number, count = map(int, self._options.share.split("/"))
        kept = [
            item for item in items if item.path.name == "test_cases.py" or not item.get_closest_marker("slow")
        ]
        items[:] = kept[number::count]
        self._log("not reached", *(item.nodeid for item in items))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if time.time() > self._options.until:
            return True
        self._log("unfinished", item.nodeid)
        return None

    def pytest_runtest_logreport(self, report):
        if report.failed or self._outcomes.get(report.nodeid, "passed") == "passed":
            self._outcomes[report.nodeid] = report.outcome
        if report.when == "teardown":
            self._log(self._outcomes[report.nodeid], report.nodeid)
