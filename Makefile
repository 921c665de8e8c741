PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
DATA ?= data
PACKAGES := cli api simulation server client strategies core

.PHONY: install demo demo-containers demo-containers-fedta test test-quick test-install test-slow test-containers bench lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	@echo "100 clients, 10 sampled, 30% uploading noise. First with no defence:"
	@$(BIN)/fedthorn simulate demo --set strategy.name=fedavg
	@printf '\nThe same, defended:\n'
	@$(BIN)/fedthorn simulate demo

demo-containers:
	@docker/demo compose.yaml

demo-containers-fedta:
	@docker/demo compose.fedta.yaml

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-quick: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not (system or slow or containers or install)'

test-install: $(READY)
	$(BIN)/pytest -m install

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-containers: $(READY)
	$(BIN)/pytest -m containers

bench: $(READY)
	$(BIN)/python benchmarks/rounds.py --data $(DATA)
	$(BIN)/python benchmarks/thorn_cost.py --data $(DATA)
	$(BIN)/python benchmarks/rules.py
	$(BIN)/python benchmarks/whole_run.py --data $(DATA)
	$(BIN)/python benchmarks/standard_setup.py --data $(DATA)
	$(BIN)/python benchmarks/finetuning.py --data $(DATA)
	$(BIN)/python benchmarks/scale.py --data $(DATA)
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/deployment.py
	$(BIN)/python benchmarks/gpu.py

# The folders install as fedthorn.X, so the checkers get links that have those names.
lint: $(READY)
	mkdir -p build/types/fedthorn
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/types/fedthorn/$$package; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/types $(BIN)/lint-imports
