"""Fixtures that run one test on every back end. `pytest --device cuda` moves them to a GPU."""

import pytest
import torch

from benchmarks.portable_path import force_portable
from deformkit._torch_version import DYNAMO_ONNX, VERSION
from older_torch import skip_without, with_todays_defaults

PORTABLE_PATH = "portable-path"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the operators run: cpu, cuda, cuda:1")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::deformkit.FallbackWarning")
    config.addinivalue_line("markers", "needs(feature): one that docs/install.md lists")
    if VERSION < (2, 9):
        torch.onnx.export = with_todays_defaults(torch.onnx.export)


def pytest_runtest_setup(item):
    features = [mark.args[0] for mark in item.iter_markers("needs")]
    if getattr(item, "callspec", None) and item.callspec.params.get("dynamo"):
        features.append(DYNAMO_ONNX)
    for feature in features:
        skip_without(feature)


def chosen_device(config):
    # Pytest learns of the option only if it finds this file before it parses its arguments.
    return torch.device(config.getoption("--device", default="cpu"))


def pytest_generate_tests(metafunc):
    device = chosen_device(metafunc.config)
    native = torch.ops.deformkit._cpu_isas() if device.type == "cpu" else [device.type]
    for fixture, names in (("native", native), ("backend", [*native, PORTABLE_PATH])):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names, indirect=True)


def select_kernels(name, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setenv("DEFORMKIT_CPU_ISA", name)
        assert torch.ops.deformkit._cpu_isa() == name
    return name


@pytest.fixture(scope="session")
def device(pytestconfig):
    device = chosen_device(pytestconfig)
    if device.type == "cuda":
        # Dense convolutions serve as references, and default to TF32.
        torch.backends.cudnn.allow_tf32 = False
    return device


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    with torch.cuda.device(device):
        yield device


@pytest.fixture
def native(request, device, monkeypatch):
    """Runs the test with each set of native kernels that the device has."""
    return select_kernels(request.param, device, monkeypatch)


@pytest.fixture
def backend(request, device, monkeypatch):
    """Like `native`, and on the portable path as well."""
    if request.param != PORTABLE_PATH:
        yield select_kernels(request.param, device, monkeypatch)
        return
    with force_portable():
        yield request.param


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
