PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# A CPU build of Torch brings no Triton, so the one that the same release pins for cards is named here.
ifeq ($(TORCH),torch==2.13.0)
TRITON = 'triton==3.7.1; sys_platform == "linux"'
endif
BIN = $(VENV)/bin
READY = $(VENV)/ready
EMULATE = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -p tests.emulation.plugin -n 2 --dist worksteal

.PHONY: demo test emulate emulate-quick lint docs bench gpu

demo: $(READY)
	$(BIN)/python examples/japanese_vowels.py

test: $(READY)-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

emulate: $(READY)-dev
	$(EMULATE) -m cuda

emulate-quick: $(READY)-dev
	$(EMULATE) -m 'cuda and quick'

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)-dev
	$(BIN)/mkdocs build --strict

bench: $(READY)-dev
	$(BIN)/python benchmarks/gram.py
	$(BIN)/python benchmarks/long_paths.py

gpu: $(READY)-dev
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name())"
	$(BIN)/pytest -m cuda
	$(BIN)/python examples/japanese_vowels.py --device cuda
	$(BIN)/python benchmarks/gpu.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(READY)-dev: $(READY)
	$(BIN)/pip install --quiet --editable '.[dev]' $(TRITON)
	touch $@
