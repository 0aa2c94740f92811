"""A pytest plugin for tools/gpu_check.sh: it keeps the tests that run on the chosen device."""

import importlib.util
import re

import pytest

# Only these are sure to be on a bare GPU machine.
REQUIRED = {"deformkit", "hypothesis", "numpy", "pytest", "torch", "torchvision"}


def skip_for_an_optional_package(report):
    missing = re.search(r"No module named '(\w+)", str(report.longrepr)) if report.failed else None
    if missing and missing[1] not in REQUIRED and importlib.util.find_spec(missing[1]) is None:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"Skipped: needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_for_an_optional_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_for_an_optional_package((yield))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        return "device" in item.fixturenames or item.path.name == "test_cuda_library.py"

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
