"""Switches other projects' own operators to ours.

`table` names the modules that we know. `hook` sees them being imported, and `handle` keeps track of
the patches in force. Each file in `projects` describes its modules with a `rule`, which `changes`
carries out by means of `switches` and `stand_ins`. `start_up` serves `python -m deformkit enable`.
"""
