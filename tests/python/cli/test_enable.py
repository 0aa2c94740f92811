"""`enable` and `disable`, in an environment of their own that sees this one's packages."""

import importlib
import os
import site
import subprocess
import sys
import textwrap
import venv
from unittest import mock

import pytest

from deformkit._cli import enable
from deformkit._cli.bench import cli as bench
from deformkit._cli.main import main
from deformkit.compat._patches.start_up import SUSPENDED
from support import ROOT

TRAIN = """
    import importlib.util, multiprocessing, sys

    def work():
        import MultiScaleDeformableAttention as extension
        return callable(extension.ms_deform_attn_backward)

    if __name__ == "__main__":
        assert importlib.util.find_spec("torchvision")
        print(sorted({"torch", "deformkit"} & set(sys.modules)))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(work))
        import torch, torchvision
        x = torch.ones(1, 2, 1, 1, dtype=torch.bfloat16)
        print(torchvision.ops.deform_conv2d(x, 0 * x, x).item())
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Runs its Python. The commands, called in this process, act on it."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    lines = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (packages / "outer.pth").write_text("\n".join(lines))
    monkeypatch.setattr(enable.sysconfig, "get_path", lambda _: str(packages))
    monkeypatch.delenv(SUSPENDED, raising=False)
    monkeypatch.setattr(site, "ENABLE_USER_SITE", False)

    def python(code):
        script = tmp_path / "train.py"
        script.write_text(textwrap.dedent(code))
        command = [tmp_path / "bin" / "python", script]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return python


def test_an_unedited_script_and_its_workers_are_switched_until_disable(environment, capsys):
    assert main(["enable"]) == main(["enable"]) == 0
    run = environment(TRAIN)
    assert run.stdout.split() == ["[]", "True", "2.0"], run.stderr
    assert main(["disable"]) == 0
    assert "No module named 'MultiScaleDeformableAttention'" in environment(TRAIN).stderr
    assert main(["disable"]) == 0
    assert "was not enabled" in capsys.readouterr().out


def test_a_known_module_waits_for_a_thread_that_is_importing_deformkit(environment):
    main(["enable"])
    run = environment("""
        import sys, threading, time

        threading.Thread(target=__import__, args=["deformkit"]).start()
        while "deformkit" not in sys.modules:
            time.sleep(0.001)
        import DCNv3
    """)
    assert (run.returncode, run.stderr) == (0, "")


def test_start_up_imports_next_to_nothing(environment):
    code = "import sys; print(*sys.modules)"
    before = set(environment(code).stdout.split())
    main(["enable"])
    added = set(environment(code).stdout.split()) - before
    assert {name.split(".")[0] for name in added} - {"importlib", "warnings"} == {"_deformkit"}


def test_a_module_that_only_shares_a_name_loads_nothing(environment, tmp_path):
    main(["enable"])
    names = ("dcn_v2", "DCNv3", "DCNv4", "ms_deform_attn", "utils", "_ext")
    for name in names:
        (tmp_path / f"{name}.py").write_text("mine = 1")
    run = environment(f"import sys, {', '.join(names)}; print('torch' in sys.modules)")
    assert (run.stdout, run.stderr) == ("False\n", "")


def test_enable_and_patch_share_one_finder(environment):
    main(["enable"])
    run = environment("""
        import sys, DCNv3, deformkit
        deformkit.patch()
        print(sum(hasattr(finder, "loans") for finder in sys.meta_path))
    """)
    assert run.stdout == "1\n", run.stderr


def test_the_benchmarks_peers_are_exempt(environment):
    main(["enable"])
    with mock.patch.dict(os.environ), mock.patch.object(bench, "run"):
        main(["bench"])
        assert "No module named 'DCNv3'" in environment("import DCNv3").stderr


def test_the_gpu_checks_peers_are_exempt(environment):
    main(["enable"])
    with mock.patch.dict(os.environ):
        importlib.import_module("benchmarks.gpu_check.__main__")._set_environment(rehearsal=True)
        assert "No module named 'DCNv3'" in environment("import DCNv3").stderr


def test_the_tool_that_times_patches_starts_from_the_projects_own_kernels(environment):
    main(["enable"])
    run = environment(f"""
        import sys
        sys.path += [{str(ROOT)!r}, {str(ROOT / "tests/python/helpers")!r}]
        import torch
        from benchmarks import time_patches
        from compat_support import our_operators

        def measure(case, turns):
            layer = time_patches.DeformableLayer(torch.nn.Conv2d(1, 1, 3))
            before = our_operators(layer, torch.ones(1, 1, 2, 2))
            with case.patch():
                return [str(before), str(our_operators(layer, torch.ones(1, 1, 2, 2)))]

        time_patches.measure, sys.argv[1:] = measure, ["--models", "resnet"]
        time_patches.main()
    """)
    assert run.stdout.endswith("| [] | ['deform_conv2d'] |\n"), run.stderr


def test_a_deformkit_that_does_not_load_breaks_no_import(environment, tmp_path):
    main(["enable"])
    (tmp_path / "dcn_v2.py").write_text("print('imported')  # dcn_v2_forward")
    run = environment("import sys; sys.modules['torch'] = None; import dcn_v2, DCNv3")
    assert run.stdout == "imported\n"
    assert "deformkit is enabled but switches nothing" in run.stderr
    assert "No module named 'DCNv3'" in run.stderr


def test_doctor_shows_the_state_and_python_survives_an_uninstall(environment, capsys, monkeypatch):
    for check in ("_cpu", "_gpus"):
        monkeypatch.setattr(f"deformkit._cli.doctor.{check}", list)
    assert main(["doctor"]) == 0
    assert "not enabled" in capsys.readouterr().out
    main(["enable"])
    assert main(["doctor"]) == 0
    assert "enabled, by" in capsys.readouterr().out
    path = enable.start_up_file()
    path.write_text(path.read_text().replace("_patches", "gone"))
    assert main(["doctor"]) == 1
    assert "enable` again" in capsys.readouterr().out
    run = environment("print('started')")
    assert (run.stdout, run.stderr) == ("started\n", "")


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(enable, "start_up_file", lambda: tmp_path / "missing" / "file.pth")
    assert main(["enable"]) == 1
    assert "Cannot write" in capsys.readouterr().err


def test_the_line_that_users_have_stored_still_finds_the_hook():
    assert enable._HOOK.parts[-4:] == ("deformkit", "compat", "_patches", "start_up.py")
    assert callable(sys.modules["deformkit.compat._patches.start_up"].start)
