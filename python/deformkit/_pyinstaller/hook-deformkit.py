"""What PyInstaller cannot find by reading our imports."""

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, collect_submodules

# These would bring other packages along, so a program gets them only if it imports them.
_ON_REQUEST = ("deformkit.viz", "deformkit._cli", "deformkit.__main__", "deformkit._pyinstaller")

hiddenimports = collect_submodules("deformkit", lambda name: not name.startswith(_ON_REQUEST))
binaries = collect_dynamic_libs("deformkit")
datas = collect_data_files("deformkit", excludes=["**/libdeformkit_*"])
# TorchScript and torch.compile read the source.
module_collection_mode = "pyz+py"
