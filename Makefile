PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: install demo test lint docs constraints gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,s3]'
	touch $@

demo: install
	test -f demo/params.yaml || $(BIN)/rewardline init demo --preset countdown-cpu
	cd demo && $(BIN)/rewardline run

# The tests start hundreds of processes, which under PYTHONDONTWRITEBYTECODE would each compile the source again.
# One more runs than there are cores, since many wait for servers.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/settings_page.py > docs/settings.md

# It installs nothing, so it runs on a box without a network. Options go in ARGS.
gpu-check:
	@$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

# Torch's CUDA build chooses its own Triton and NVIDIA libraries.
constraints:
	$(BIN)/pip list --format freeze --exclude rewardline --exclude pip --exclude triton \
		| grep -v '^nvidia-' | sed 's/+cpu$$//' > constraints.txt
