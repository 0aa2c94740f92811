"""What can be read off the files in dist/ without running them. `make check-wheels` runs this."""

import json
import re
import subprocess
import tarfile
import zipfile
from importlib.metadata import files
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LINUX_X86, LINUX_ARM = "manylinux_2_28_x86_64", "manylinux_2_28_aarch64"
WINDOWS, MACOS = "win_amd64", "macosx_11_0_arm64"
LIBRARIES = {
    LINUX_X86: ["libdeformkit_cpu.so", "libdeformkit_cuda.so"],
    LINUX_ARM: ["libdeformkit_cpu.so"],
    WINDOWS: ["libdeformkit_cpu.dll"],
    MACOS: ["libdeformkit_cpu.dylib"],
}
C_LIBRARIES = {platform: names[0].replace("_cpu", "_c") for platform, names in LIBRARIES.items()}
SYSTEM_LIBRARIES = re.compile(
    r"lib(c|m|dl|rt|pthread|gcc_s)\.so\.\d|ld-linux.*|/usr/lib/libSystem\.B\.dylib"
    r"|KERNEL32\.dll|api-ms-win-crt-.*"
)


def wheel_for(platform):
    (wheel,) = ROOT.glob(f"dist/deformkit-*-py3-none-{platform}.whl")
    return wheel


def extract_libraries(platform, folder):
    with zipfile.ZipFile(wheel_for(platform)) as wheel:
        return [Path(wheel.extract(f"deformkit/{name}", folder)) for name in LIBRARIES[platform]]


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("platform", LIBRARIES)
def test_a_wheel_holds_the_package_and_its_libraries_and_needs_only_pytorch(platform):
    with zipfile.ZipFile(wheel_for(platform)) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
        (metadata,) = (wheel.read(name).decode() for name in names if name.endswith("/METADATA"))
    sources = output_of("git", "-C", ROOT / "python", "ls-files", "-co", "--exclude-standard")
    libraries = [*LIBRARIES[platform], C_LIBRARIES[platform]]
    expected = {*sources.split(), *(f"deformkit/{name}" for name in libraries)}
    assert {name for name in names if ".dist-info/" not in name} == expected
    licences = {Path(name).name for name in names if ".dist-info/licenses/" in name}
    assert licences == {"LICENSE", "THIRD-PARTY-NOTICES.txt"}
    assert re.findall(r"^Requires-Dist: ([^;\n]*)$", metadata, re.MULTILINE) == ["torch>=2.1.0a0"]
    assert wheel_for(platform).stat().st_size <= 60 * 2**20


def test_the_sdist_holds_nothing_built():
    (sdist,) = ROOT.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        suffixes = {Path(name).suffix for name in archive.getnames()}
    assert {".cpp", ".cu"} <= suffixes
    assert not suffixes & {".so", ".dll", ".dylib", ".o", ".a", ".whl"}


@pytest.mark.parametrize("platform", [LINUX_X86, LINUX_ARM])
def test_auditwheel_allows_the_tag_but_for_the_libraries_of_pytorch(platform):
    report = json.loads(output_of("auditwheel", "show", "--json", wheel_for(platform)))
    glibc, architecture = re.fullmatch(r"manylinux_2_(\d+)_(\w+)", report["sym_tag"]).groups()
    assert int(glibc) <= 28 and platform.endswith(architecture)
    assert set(report["external_libs"]) <= {"libtorch_cpu.so", "libtorch_cuda.so"}
    assert not report["unsupported_isa"]


@pytest.mark.parametrize("platform", [LINUX_X86, LINUX_ARM])
def test_linux_libraries_share_no_symbol_and_name_no_folder(platform, tmp_path):
    for library in extract_libraries(platform, tmp_path):
        assert not output_of("nm", "--dynamic", "--defined-only", library)
        assert not re.search("RPATH|RUNPATH", output_of("readelf", "--dynamic", library))


def find_lines(pattern, *command):
    return set(re.findall(pattern, output_of(*command), re.MULTILINE))


def needed_libraries(library):
    listed = find_lines(r"^  (\S+)$", "llvm-readobj", "--needed-libs", library)
    return {name for name in listed if "deformkit" not in name}


def imports_from_pytorch(library):
    if library.suffix == ".dll":
        blocks = output_of("llvm-readobj", "--coff-imports", library).split("Import {")
        return {s for b in blocks if "Name: torch" in b for s in re.findall(r"Symbol: (\S+)", b)}
    if library.suffix == ".dylib":
        # The linker has looked up the others in the system's library.
        return find_lines(r"external (\S+)(?! \(from libSystem)(?: |$)", "llvm-nm", "-mu", library)
    # The system's symbols end in @VERSION, and auditwheel checks those.
    return find_lines(r" U (\w+)$", "llvm-nm", "--dynamic", library)


def exports(library):
    if library.suffix == ".dll":
        return find_lines(r"Name: (\S+)", "llvm-readobj", "--coff-exports", library)
    table = "--dynamic" if library.suffix == ".so" else "--extern-only"
    return find_lines(r" T (\w+)", "llvm-nm", "--no-sort", table, library)


@pytest.mark.parametrize("platform", LIBRARIES)
def test_the_c_library_exports_its_api_and_needs_only_the_system(platform, tmp_path):
    with zipfile.ZipFile(wheel_for(platform)) as wheel:
        library = Path(wheel.extract(f"deformkit/{C_LIBRARIES[platform]}", tmp_path))
    header = (ROOT / "include/deformkit/c_api.h").read_text()
    exported = {name.lstrip("_") for name in exports(library)}
    assert set(re.findall(r"(deformkit_\w+)\(", header)) <= exported
    assert all(SYSTEM_LIBRARIES.fullmatch(name) for name in needed_libraries(library))


@pytest.mark.parametrize("release", ["first-stable", "newest"])
@pytest.mark.parametrize("platform", LIBRARIES)
def test_pytorch_has_every_symbol_that_a_library_imports(platform, release, tmp_path):
    folder = ROOT / "build/torch" / release / platform / "torch/lib"
    for library in extract_libraries(platform, tmp_path):
        needed, imported = needed_libraries(library), imports_from_pytorch(library)
        others = [Path(name).name for name in needed if not SYSTEM_LIBRARIES.fullmatch(name)]
        assert all(re.match(r"(lib)?torch_(cpu|cuda)\.", name) for name in others), others
        assert any(name.endswith("aoti_torch_check") for name in imported)
        assert not imported.difference(*(exports(folder / name) for name in others))


def test_the_gpu_code_serves_every_x86_machine_from_compute_capability_7_5_on(tmp_path):
    (cuobjdump,) = (f.locate() for f in files("nvidia-cuda-cuobjdump") if f.name == "cuobjdump")
    library = extract_libraries(LINUX_X86, tmp_path)[1]
    machine_code = re.findall(r"\.sm_(\d+)\.cubin", output_of(cuobjdump, "--list-elf", library))
    ptx = re.findall(r"\.sm_(\d+)\.ptx", output_of(cuobjdump, "--list-ptx", library))
    assert ptx
    # Every source file has one of each.
    assert sorted(machine_code) == sorted(["75", "80", "90", "100", "120"] * len(ptx))
