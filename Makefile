PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
export QMESH_TEST_PROFILE ?= all
RABBITMQ_VERSION = 4.2.5
RABBITMQ = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/qmesh-tests/rabbitmq-$(RABBITMQ_VERSION)
SUITES = $(filter-out tests/interop,$(patsubst %/__init__.py,%,$(wildcard tests/*/__init__.py)))

ifeq ($(origin PYTHON) $(wildcard $(BIN)/pip),command line $(BIN)/pip)
ifneq ($(shell $(PYTHON) -VV),$(shell $(BIN)/python -VV))
$(error $(VENV) was made with another Python: delete it, or add VENV=/path/to/another)
endif
endif

.PHONY: run test trial lint interop fuzz simulate simulate-failover chaos bench rabbitmq

run: $(VENV)/installed-base
	$(BIN)/twistd -n --pidfile= qmesh

test: $(VENV)/installed-test
	$(BIN)/pytest -n 2 $(SUITES)

trial: $(VENV)/installed-test
	$(BIN)/python -m twisted.trial -j 2 $(subst /,.,$(SUITES))

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

interop: rabbitmq $(VENV)/installed-test $(VENV)/installed-interop
	$(BIN)/pytest -n 2 --dist loadfile --durations 15 tests/interop

fuzz: $(VENV)/installed-test $(VENV)/installed-fuzz
	$(BIN)/python -m tests.fuzz

simulate: $(VENV)/installed-test
	$(BIN)/python -m tests.broker.store.simulation --seeds 100000

simulate-failover: $(VENV)/installed-test
	$(BIN)/python -m tests.replication.simulation --seeds 100000

chaos: $(VENV)/installed-test $(VENV)/installed-interop
	$(BIN)/python -m tests.interop.replication.chaos --faults 200 --logs build/chaos

bench: rabbitmq $(VENV)/installed-test $(VENV)/installed-interop $(VENV)/installed-bench
	$(BIN)/python -m benchmarks

rabbitmq: $(RABBITMQ)/bin/rabbitmq-server

$(RABBITMQ)/bin/rabbitmq-server:
	@command -v micromamba >/dev/null || { echo "RabbitMQ comes from conda-forge: install micromamba"; exit 1; }
	micromamba create --quiet --yes --prefix $(RABBITMQ) --override-channels --channel conda-forge rabbitmq-server=$(RABBITMQ_VERSION)

# A venv that could not be finished has a python, but no pip.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("qmesh needs Python 3.11 or newer: add PYTHON=/path/to/one")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-base: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
