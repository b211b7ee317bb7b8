PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TOOLCHAIN ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),gpu,build)
# CUDA 13 needs driver 580.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | awk '/^[0-9]/ && $$1 + 0 < 580 { old = 1 } END { print old ? 12 : 13 }')
GPU := $(or $(if $(filter 13,$(CUDA)),gpu),$(if $(filter 12,$(CUDA)),gpu12),$(error CUDA must be 12 or 13))
EXTRA := $(patsubst gpu,$(GPU),$(TOOLCHAIN))
FOLDERS := $(addsuffix /.,$(shell find exporter engines parity bench -type d -not -name __pycache__))

# Such common names may mean something else in the environment, so they count only on the command line.
SETTINGS := MODEL DATA CONFIG RECIPE TARGET OUT FROM REPLACE
$(foreach name,$(SETTINGS),$(if $(filter environment,$(origin $(name))),$(eval $(name) :=)))
unexport $(SETTINGS) CUDA GPU EXTRA

# A value reaches the command as one word, whatever it holds.
quoted = '$(subst ','\'',$(value $1))'
option = $(if $(value $2),$1 $(call quoted,$2))
comma := ,
target_options = $(foreach target,$(subst $(comma), ,$(value TARGET)),--target $(call quoted,target))
build_options = $(call option,--recipe,RECIPE) $(target_options) $(call option,--out,OUT)
model_options = $(call option,--data,DATA) $(call option,--config,CONFIG) $(call option,--from,FROM)
model_options += $(if $(filter 1 yes true,$(REPLACE)),--replace)

.PHONY: engine install doctor test test-slow test-gpu lint bench

engine: install
ifneq ($(value MODEL),)
	@$(BIN)/sparsegate build $(build_options) $(model_options) -- $(call quoted,MODEL)
else ifneq ($(value DATA)$(value CONFIG)$(value FROM),)
	$(error DATA, CONFIG and FROM need MODEL=your checkpoint)
else
	@$(BIN)/sparsegate demo $(build_options)
endif

install: $(VENV)/.$(EXTRA)

doctor: install
	@$(BIN)/sparsegate doctor $(target_options)

test: $(VENV)/.$(EXTRA)-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-slow: $(VENV)/.$(EXTRA)-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m 'slow and not gpu'

test-gpu: $(VENV)/.$(GPU)-dev
	$(BIN)/pytest -q -m gpu

lint: $(VENV)/.$(EXTRA)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.$(EXTRA)-bench
	$(BIN)/sparsegate bench --matrix

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Any two toolchains install different libraries under the same names.
extras = $(subst -,$(comma),$*)
installed = $(foreach name,build gpu gpu12,$(if $(wildcard $(VENV)/.$(name) $(VENV)/.$(name)-*),$(name)))
clashing = $(filter-out $(subst -, ,$*),$(installed))

# The stamp's name lists the extras. The strict editable install links each file, so it is redone when a folder changes.
$(VENV)/.%: pyproject.toml constraints.txt $(FOLDERS) | $(BIN)/pip
	$(if $(clashing),$(error $(VENV) holds sparsegate[$(clashing)], which clashes with sparsegate[$(extras)]. Delete it, or name another folder with VENV=))
	@echo "Installing sparsegate[$(extras)] into $(VENV)"
	@bash docker/constraints.sh $(extras) > $(VENV)/constraints.txt
	@$(BIN)/pip install -q -c $(VENV)/constraints.txt -e '.[$(extras)]' --config-settings editable_mode=strict
	@touch $@

include docker/docker.mk
