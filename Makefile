# Every target sets up what it needs, in .venv. Only models, test-models and bench need PyTorch, in .venv-export.
PYTHON ?= python$(shell cat .python-version)
DEVICE ?= cpu
BIN := .venv/bin
READY := .venv/.ready
EXPORTER := .venv-export/.ready
export TORCH_PYTHON ?= $(CURDIR)/.venv-export/bin/python

# Name a Python that already has PyTorch as TORCH_PYTHON, and none is installed.
ifneq ($(TORCH_PYTHON),$(CURDIR)/.venv-export/bin/python)
EXPORTER :=
endif

# Some mirrors of Hugging Face ask for a timeout of years, and httpcore2 2.19 overflows beyond 24 days.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell t=$(HF_HUB_ETAG_TIMEOUT); echo $$((t < 86400 ? t : 86400)))
endif

.PHONY: demo test test-models test-operators test-ray test-mutations conformance models bench lint format clean

demo: $(READY)
	$(BIN)/python examples/search.py

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8

test-models: $(READY) $(EXPORTER)
	$(BIN)/python -m benchmarks export reference,real,published,architectures
	$(BIN)/pytest -n auto --maxprocesses 4 tests/real

test-operators: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 16 -m exhaustive

test-ray: .venv-ray/.ready
	.venv-ray/bin/pytest -m ray tests/test_ray.py

test-mutations: $(READY)
	$(BIN)/python tests/mutations.py 10000

conformance: $(READY)
	$(BIN)/python tests/conformance.py --jobs 2 '$(PATTERN)'

models: $(READY) $(EXPORTER)
	$(BIN)/python -m benchmarks export real

bench: $(READY) $(EXPORTER)
	$(BIN)/python -m benchmarks speed $(DEVICE)

# mypy cannot follow three folders that install under one name, so it reads a copy laid out as installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && cd build/types && rm -rf headrace benchmarks examples
	cp -rp pipeline build/types/headrace
	cp -rp ops kernels build/types/headrace/
	cp -rp benchmarks examples build/types/
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml headrace benchmarks examples

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv .venv-export .venv-ray build *.egg-info

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[cpu,examples,test]'
	touch $@

.venv-export/.ready: benchmarks/requirements-export.txt
	$(PYTHON) -m venv .venv-export
	.venv-export/bin/pip install --no-compile --requirement $<
	touch $@

.venv-ray/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-ray
	.venv-ray/bin/pip install --no-compile --editable '.[cpu,ray]' psutil pytest pytest-timeout 'tritonclient[http]'
	touch $@
