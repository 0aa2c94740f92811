"""A pytest plugin for runs on a GPU, real or emulated: it keeps the tests that take a device.

It also names each failure at once, and keeps a CUDA error from failing the tests that follow.
"""

import importlib.util
import os
import re
import sys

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


def pytest_addoption(parser):
    parser.addoption("--first-of-each-file", action="store_true", help="enough for a rehearsal")


# After -m and -k have had their say.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    wanted = [i for i in items if "device" in i.fixturenames or i.path.stem == "test_cuda_library"]
    if config.getoption("--first-of-each-file"):
        wanted = list({item.path: item for item in reversed(wanted)}.values())
    kept = set(wanted)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    # What only a GPU can show comes first, in case the time runs out.
    items[:] = sorted(wanted, key=lambda item: not item.path.stem.startswith("test_cuda"))


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = " ".join(str(crash.message if crash else report.longrepr).split())
        print(f"\n=> FAILED {report.nodeid}: {reason:.200}", flush=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """An error in a kernel spoils its process for good. xdist replaces a worker that ends."""
    result = yield
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        message = f"{item.nodeid} left the GPU unusable: {error}"
        if "PYTEST_XDIST_WORKER" not in os.environ:
            pytest.exit(message, returncode=1)
        print(message, file=sys.stderr, flush=True)
        os._exit(1)
    return result
