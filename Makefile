PYTHON ?= python3
INSTALL = .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint setup

demo: .venv/installed
	.venv/bin/ponder demo --out runs/demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

setup: .venv/installed-dev

.venv/bin/python:
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/installed: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
