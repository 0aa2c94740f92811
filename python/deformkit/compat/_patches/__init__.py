"""Switches other projects' own operators to ours, and never changes a result by that.

`table` names the modules that we know, `hook` sees them being imported, and `handle` keeps track of
the patches in force. `changes` carries out a module's rule, from `projects`, in three ways:

- A missing extension gets one of the `stand_ins`, unless its importer has one of its own
  `import_fallbacks`, or its caller one of the `call_fallbacks`. The project's Python runs as it is.
- Python is replaced by one of the `forms` if its `fingerprint` is in `checked.txt`.
- A compiled extension that loads is replaced where it passes a `comparison`.

`switches` then decide call by call whose code runs. `start_up` serves `python -m deformkit enable`.
"""
