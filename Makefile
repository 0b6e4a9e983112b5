PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test install

demo: $(READY)
	$(BIN)/lhotse-ext demo $(if $(CORPUS),--corpus "$(CORPUS)")

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
