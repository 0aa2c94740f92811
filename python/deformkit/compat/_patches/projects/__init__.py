"""One file for each project. None imports its project: the table says when a rule is due."""
