# `pre-commit install` runs these before each commit. They use the tools in .venv, at the versions
# that pyproject.toml pins, so the two cannot disagree. `make install` sets that up.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/python -m ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/python -m ruff format --force-exclude
        language: system
        types_or: [python, markdown]
