"""One file for each way in which exporters write a deformable layer.

Each has `find`, which lists a node for every such layer, and `match`, which writes a replacement
for one or raises `LeftAlone`. A match is a guess until it has been proved.
"""
