# The hooks run the tools that `make setup` installs, so they have the versions that CI has.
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
      - id: optdsl-fmt
        name: optdsl fmt
        entry: .venv/bin/optdsl fmt
        language: system
        files: ^specs/.*\.opt$
      - id: generated
        name: generated/ is current
        entry: make check-generated
        language: system
        files: ^(generated|grammars|optdsl|specs|templates)/
        exclude: ^optdsl/runtime/
        pass_filenames: false
