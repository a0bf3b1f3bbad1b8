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

.PHONY: demo test quick lint install programs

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

# The `programs` extra, in an environment that sees ours and cannot change it. ONNX Runtime's CPU
# package, which piper brings, would hide the GPU's.
PROGRAMS := $(VENV)/programs
programs: $(ENVIRONMENT)
	$(PYTHON) -m venv --without-pip $(PROGRAMS)
	$(PYTHON) -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(PROGRAMS)/lib/python*/site-packages)/ours.pth"
	$(PROGRAMS)/bin/python -m pip install --no-compile --no-warn-conflicts $$($(PYTHON) -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["programs"])')
	$(PROGRAMS)/bin/python -m pip uninstall --yes onnxruntime

$(VENV)/.installed: pyproject.toml setup.py $(shell find ep/native -name '*.cc' -o -name '*.h')
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[zoo,test,lint]'
	touch $@
