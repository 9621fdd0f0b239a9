PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install

.PHONY: install test lint demo reference docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint constraints.txt --editable '.[dev,hub,mlflow,onnx,tune,wandb]'
	@# braindecode imports torchaudio, whose optional extension does not load beside a CPU build of torch.
	$(BIN)/python -c 'import torchaudio' 2>/dev/null || rm .venv/lib/*/site-packages/torchaudio/lib/*.so
	touch $@

test: install
	@# Many tests wait for a cluster, a retry or the disk, so it takes three processes to fill two cores.
	$(BIN)/pytest --numprocesses 3 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/brainscale demo

reference: install
	$(BIN)/python -m brainscale.config.reference > docs/reference.md

docs: install
	$(BIN)/mkdocs build --strict
