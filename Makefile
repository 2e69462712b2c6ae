PYTHON ?= python$(shell cat .python-version)
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
OLDEST := .venv/oldest
PYTEST := -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -q
# Tests that train no model.
FAST_TESTS := tests/architecture tests/data tests/recipe tests/report tests/tasks tests/test_storage.py \
    tests/models/test_cost.py tests/models/test_activation_maps.py tests/models/weights/test_hub.py \
    tests/experiments/test_statistics.py tests/experiments/pick/test_candidates.py \
    tests/experiments/study/test_error_table.py \
    --ignore=tests/architecture/test_cost.py --ignore=tests/data/sources/test_tfds.py

# Python compiles the few modules that are used, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test-fast test test-all test-oldest ready kernels lint

quickstart: .venv/package.stamp
	$(BIN)/keras-scaled train quickstart

test-fast: .venv/dev.stamp
	$(BIN)/python $(PYTEST) -m "not slow" $(FAST_TESTS)

test: ready
	$(BIN)/python $(PYTEST) -m "not slow"

test-all: ready
	$(BIN)/python $(PYTEST)

# The tests with each requirement at its lower bound. Two indirect ones are held back as well:
# their later releases do not suit the oldest protobuf and Matplotlib.
test-oldest: ready
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	sed -n 's/^    \(.*\)>=/\1==/p' setup.cfg > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --editable ".[dev]" --constraint $(OLDEST)/bounds.txt \
	    "tensorflow-metadata<1.17.2" "pyparsing<3.3"
	$(OLDEST)/bin/python $(PYTEST)
	$(BIN)/python -m pytest -q tests/exporters/test_oldest.py

# Compiling the kernels and linting take one core each.
ready: .venv/dev.stamp
	$(MAKE) --jobs=2 lint kernels

kernels: .venv/dev.stamp
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -c "from keras_scaled.cpu_backend import library; library.is_available()"

lint: .venv/dev.stamp
	$(BIN)/ruff check . tools/benchmark tools/check_hardware
	$(BIN)/ruff format --check . tools/benchmark tools/check_hardware
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package.stamp: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/dev.stamp: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ .venv/package.stamp
