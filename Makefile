BIN := .venv/bin
INSTALLED := .venv/installed
TEST_TOOLS := .venv/test-tools

# uv provides the interpreter named in .python-version. If it is not on PATH, any python3 can
# install it into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: install demo test fast long lint upgrade

install: $(INSTALLED)

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# UV_TORCH_BACKEND=cpu selects the PyTorch build that has no CUDA libraries.
$(INSTALLED): pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode \
		--constraints constraints.txt --editable ".[dev]"
	$(BIN)/gestures download encoders
	touch $@

# Independent readers of our output, and the smallest speech models.
$(TEST_TOOLS): $(INSTALLED) tests/js/package-lock.json
	npm ci --prefix tests/js --engine-strict --no-audit --no-fund
	GESTURES_WHISPER=openai/whisper-tiny $(BIN)/gestures download speech
	touch $@

demo: install
	$(BIN)/gestures demo --out demo

# The slow tests run serially, because only one Ray cluster may run at a time.
test: fast
	$(BIN)/pytest -m "slow and not long"

# Everything that starts no Ray cluster and loads no full-size model.
fast: $(TEST_TOOLS)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		-m "not slow and not long"

# The tests that are too slow for CI.
long: $(TEST_TOOLS)
	$(BIN)/pytest -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Pins every dependency to its latest release within the bounds in pyproject.toml.
upgrade: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --universal --upgrade --no-annotate \
		--python-version $(shell cat .python-version) \
		--custom-compile-command "make upgrade" --output-file constraints.txt
