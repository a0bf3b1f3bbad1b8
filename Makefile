# Each target sets up .venv first. To use an environment of your own: make test PYTHON=python3

VENV := .venv
JOBS ?= 2

ifeq ($(origin PYTHON), command line)
ENVIRONMENT :=
else
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/.installed
endif

.PHONY: demo test lint install

demo: $(ENVIRONMENT)
	$(PYTHON) -m ort_triton demo

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n $(JOBS) $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
# The folders become one package only when installed, so mypy reads a scratch install.
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && rm -rf build && \
	$(PYTHON) -m pip install --quiet --no-deps --target "$$site" . && \
	python=$$($(PYTHON) -c 'import sys; print(sys.executable)') && cd "$$site" && \
	"$$python" -m mypy --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" -p ort_triton

install: $(ENVIRONMENT)

$(VENV)/.installed: pyproject.toml setup.py $(wildcard ep/native/*)
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[zoo,test,lint]'
	touch $@
