# Each target sets up .venv first. To use an environment of your own: make test PYTHON=python3

VENV := .venv
JOBS ?= 2

ifeq ($(origin PYTHON), command line)
ENVIRONMENT :=
else
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/.installed
endif

# Many tests start Python, which should find our modules compiled. Each worker has one core, where
# the thread pools of NumPy and torch would only spin.
PYTEST = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n $(JOBS) --dist worksteal

.PHONY: demo test quick lint install

demo: $(ENVIRONMENT)
	$(PYTHON) -m ort_triton demo

test: $(ENVIRONMENT)
	$(PYTEST) $(ARGS)

# One case of each test, outside the folders whose tests compile, export or start processes.
quick: $(ENVIRONMENT)
	$(PYTEST) --first-cases $(addprefix --ignore=tests/,api ep models) $(ARGS)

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

$(VENV)/.installed: pyproject.toml setup.py $(shell find ep/native -name '*.cc' -o -name '*.h')
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[zoo,test,lint]'
	touch $@
