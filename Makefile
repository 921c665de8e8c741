PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
DATA ?= data
PACKAGES := cli api simulation server client strategies core
IN_PARALLEL := --numprocesses 2 --dist worksteal

.PHONY: install bytecode demo demo-containers demo-containers-fedta demo-containers-secure test test-quick test-thorough coverage test-install test-slow test-containers test-gpu bench lint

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

demo-containers-secure:
	@docker/demo compose.secure.yaml

# The tests start many processes, which may not be allowed to cache the bytecode.
bytecode: $(READY)
	$(BIN)/python -m compileall -q $(PACKAGES)

test: bytecode
	$(BIN)/pytest $(IN_PARALLEL)

test-quick: bytecode
	$(BIN)/pytest $(IN_PARALLEL) -m 'not (system or thorough or slow or containers or install)'

test-thorough: bytecode
	$(BIN)/pytest $(IN_PARALLEL) -m thorough

# Of `make test`. The paths are absolute, since the tests' processes work in other folders.
coverage: export FEDTHORN_ROOT := $(CURDIR)
coverage: bytecode
	rm -rf build/coverage
	$(BIN)/coverage run -m pytest $(IN_PARALLEL)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-install: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m install

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-containers: $(READY)
	$(BIN)/pytest -m containers

# It takes the machine's own torch and torchvision, and adds only what these tests import.
GPU_NEEDS := charset-normalizer cloudpickle filelock 'flwr>=1.40,<2' hypothesis 'opacus>=1.5.3' \
	pillow platformdirs pyarrow 'pydantic>=2.12' pytest 'python-calamine>=0.12' safetensors \
	scikit-learn threadpoolctl tomli-w
test-gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(PYTHON) -m venv --system-site-packages build/gpu-venv
	build/gpu-venv/bin/pip install --quiet $(GPU_NEEDS)
	build/gpu-venv/bin/pip install --quiet --no-deps --editable .
	build/gpu-venv/bin/python -m pytest tests/gpu
	build/gpu-venv/bin/python benchmarks/gpu.py

bench: bytecode
	$(BIN)/python benchmarks/ways_in/run.py
	$(BIN)/python benchmarks/ways_in/growth.py
	$(BIN)/python benchmarks/rounds.py --data $(DATA)
	$(BIN)/python benchmarks/one_core.py --data $(DATA)
	$(BIN)/python benchmarks/rules.py
	$(BIN)/python benchmarks/whole_run.py --data $(DATA)
	$(BIN)/python benchmarks/standard_setup.py --data $(DATA)
	$(BIN)/python benchmarks/finetuning.py --data $(DATA)
	$(BIN)/python benchmarks/scale.py --data $(DATA)
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/watchers.py --data $(DATA)
	$(BIN)/python benchmarks/deployment.py
	$(BIN)/python benchmarks/server_memory.py
	$(BIN)/python benchmarks/many_clients.py
	$(BIN)/python benchmarks/cut_link.py
	$(BIN)/python benchmarks/secure.py --data $(DATA)
	$(BIN)/python benchmarks/leakage.py --data $(DATA)

# The folders install as fedthorn.X, so the checkers get links that have those names.
lint: $(READY)
	mkdir -p build/types/fedthorn
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/types/fedthorn/$$package; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/types $(BIN)/lint-imports
