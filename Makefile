PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: chaos demo test soak browser suite docs lint clean

demo: $(VENV)/.has-mnist
	$(BIN)/shardsim plan lenet
	$(BIN)/shardsim run lenet

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2

# Needs `chromium` on the PATH, or CHROMIUM=/path/to/it.
browser: $(VENV)/.has-dev
	$(BIN)/pytest tests/report/browser

# Kills actors at random moments and cuts a node off. It takes a few minutes.
chaos: $(VENV)/.has-dev
	$(BIN)/python -m tests.runtime.chaos

soak: $(VENV)/.has-dev
	$(BIN)/python -m tests.testing.soak

# MindSpore 1.3's own parallel tests. SUITE holds its tests/; UNCOUNTED may list tests to leave out.
suite: $(VENV)/.has-dev
	$(BIN)/python -m tests.compat.suite "$(SUITE)" $(UNCOUNTED)

docs: $(VENV)/.has-dev
	$(BIN)/python -m tests.compat.support_page

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shardsim needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The project with one extra, installed again whenever pyproject.toml changes.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	$(BIN)/python -m compileall -q shardsim
	touch $@
