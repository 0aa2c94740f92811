"""What PyInstaller cannot find by reading our imports."""

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, collect_submodules

# The first three would bring other packages along, so a program gets them only if it imports them.
# The libraries look like extension modules, and are none.
_LEFT_OUT = ("viz", "_cli", "__main__", "_pyinstaller", "libdeformkit")

hiddenimports = collect_submodules(
    "deformkit", lambda name: not name.removeprefix("deformkit.").startswith(_LEFT_OUT)
)
binaries = collect_dynamic_libs("deformkit")
datas = collect_data_files("deformkit", excludes=["**/libdeformkit_*"])
# TorchScript and torch.compile read the source.
module_collection_mode = "pyz+py"
