# Each target sets up what it needs in .venv. To choose the Python, run: make demo PYTHON=/path/to/python
PYTHON ?= >=3.12
BIN := .venv/bin
# uv finds a suitable Python, or fetches one. Where uv is missing, any python3 can install it.
UV := $(or $(shell command -v uv),.tools/bin/uv)
PYENV_PYTHONS := $(subst $() ,:,$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[2-9]*/bin))

.PHONY: demo test lint docs benchmark studies installs

demo: .venv/library
	$(BIN)/python -m drm.demo

test: .venv/tools
	$(BIN)/python -m pytest -q -n 2

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/tools
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

benchmark: .venv/tools
	$(BIN)/python benchmarks/speed.py

studies: .venv/tools
	$(BIN)/python -m pytest -q -m study
	set -e; for study in binary_factors calibration coverage_of_intervals fuzzed_formulas generated_models; do \
		$(BIN)/python studies/$$study.py; \
	done

# A wheel and the repository itself must each install and run away from the checkout.
installs: | $(UV)
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(abspath $(UV)) build -q --wheel --python $(BIN)/python -o "$$work"; \
	for source in "$$work"/*.whl "git+file://$(CURDIR)"; do \
		$(abspath $(UV)) venv -q --clear --python $(BIN)/python "$$work/env"; \
		$(abspath $(UV)) pip install -q --compile-bytecode --python "$$work/env" "$$source"; \
		(cd "$$work" && env/bin/python -c "import gllvm" && env/bin/python -m drm.demo); \
	done
installs: .venv/library

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install -q uv

$(BIN)/python: | $(UV)
	PATH="$$PATH:$(PYENV_PYTHONS)" $(UV) venv -q --clear --python "$(PYTHON)" .venv

.venv/library: EXTRAS =
.venv/tools: EXTRAS = [dev]
.venv/library .venv/tools: pyproject.toml | $(BIN)/python
	$(UV) pip install -q --compile-bytecode --python .venv -e ".$(EXTRAS)"
	$(BIN)/python -m compileall -q drm gllvm
	touch $@
