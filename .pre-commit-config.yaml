# The checks of `make lint`, with the versions in .venv. Run `make install` first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^brainscale/.*\.py$
        pass_filenames: false
      - id: reference
        name: docs/reference.md
        entry: make reference
        language: system
        files: ^brainscale/config/
        pass_filenames: false
