# The formatters, in the versions that `make lint` checks with. Install with `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: format
        name: make format
        entry: make format
        language: system
        files: \.(py|h|cpp|cuh|cu)$
        pass_filenames: false
