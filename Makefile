# make demo                  set up, and run everything on sample_images/
# make IMAGES=my/photos      the stages as file targets, in build/photos/; only what changed is redone
# make deep                  add the extra for deep words, with CUDA only where there is a GPU
# make test                  linters, type checker and tests
# make bench DATA=DIRECTORY  each stage beside its fastest peer; DIRECTORY holds train/CLASS/* and test/CLASS/*
# make lock                  update requirements.lock to the newest releases

PYTHON ?= python3
VENV ?= .venv
IMAGES ?= sample_images
# Options for the stages, as in: make IMAGES=my/photos FIT='--parts 32'
EXTRACT ?=
CODEBOOK ?=
FIT ?=
# Further extras for `make test`, as in: make test EXTRAS='cluster deep'
EXTRAS ?=
# The pinned versions. `make LOCK=` installs the newest that pyproject.toml allows.
LOCK ?= requirements.lock

empty :=
shell_quote = '$(subst ','\'',$1)'
# Make does not support other characters in a target name.
sanitize_target = $(shell printf %s $(call shell_quote,$1) | LC_ALL=C tr -c 'A-Za-z0-9_.,+@~/\200-\377-' _)
require_valid_target = $(if $(subst x$(call sanitize_target,$(value $1)),,x$(value $1))$(filter -%,$(value $1)),$(error \
	$1=$(value $1) contains a space or a character that make does not support. Use letters, digits and _ - . or run `vwlda run`))

# A dollar sign in a directory name is part of the name.
override IMAGES := $(value IMAGES)
override DATA := $(value DATA)
ifeq ($(origin OUT),undefined)
OUT := build/$(call sanitize_target,$(notdir $(lastword $(abspath $(subst $(empty) ,_,$(IMAGES))))))
endif
$(foreach variable,OUT VENV,$(call require_valid_target,$(variable)))

VWLDA := $(VENV)/bin/vwlda
INSTALL_STAMP := $(VENV)/.installed
PIP := $(VENV)/bin/pip install --quiet --disable-pip-version-check --prefer-binary $(addprefix --constraint ,$(LOCK))

.PHONY: all demo deep test bench lock clean FORCE
.DELETE_ON_ERROR:

all: $(OUT)/parts.csv $(OUT)/report.html $(OUT)/summary.txt
	@cat $(OUT)/summary.txt

demo: $(INSTALL_STAMP)
	$(VWLDA) run sample_images -o out

deep: $(VENV)/.extra-deep

# Tests start many interpreters, which should not each compile the package, even under PYTHONDONTWRITEBYTECODE.
# The short timeout keeps idle BLAS threads from spinning on the other workers' cores.
test: $(INSTALL_STAMP) $(addprefix $(VENV)/.extra-,dev $(EXTRAS))
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy
	$(VENV)/bin/python -m compileall -q vwlda
	OPENBLAS_THREAD_TIMEOUT=4 $(VENV)/bin/pytest -q --numprocesses logical --maxprocesses 8 --dist loadfile

bench: $(INSTALL_STAMP) $(VENV)/.extra-bench
	$(if $(DATA),,$(error Give DATA=DIRECTORY, with train/CLASS/* and test/CLASS/* in it))
	$(VENV)/bin/python -m benchmarks $(call shell_quote,$(DATA)) $(BENCH)

# One resolution for every platform and Python version. PyTorch is left out, because its build depends on the GPU.
lock: $(VENV)/.extra-dev
	echo "torch; sys_platform == 'never'" | $(VENV)/bin/uv pip compile pyproject.toml --quiet --upgrade --all-extras \
		--universal --python-version 3.11 --overrides - --no-annotate --custom-compile-command 'make lock' \
		--output-file requirements.lock

clean:
	rm -rf build

$(INSTALL_STAMP): pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@touch $@

$(VENV)/.extra-%: $(INSTALL_STAMP)
	$(PIP) --editable '.[$*]'
	@touch $@

# On Linux, PyPI's torch brings gigabytes of CUDA, which is of no use without an NVIDIA GPU.
$(VENV)/.extra-deep: $(INSTALL_STAMP)
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi > /dev/null; then \
		$(PIP) --index-url https://download.pytorch.org/whl/cpu $$(grep -o 'torch>=[0-9.]*' pyproject.toml); \
	fi
	$(PIP) --editable '.[deep]'
	@touch $@

# `extract` detects changed images itself, and leaves the manifest untouched if there are none.
$(OUT)/features/manifest.json: FORCE | $(INSTALL_STAMP)
	$(VWLDA) extract -o $(@D) $(EXTRACT) -- $(call shell_quote,$(IMAGES))

# Stamp files that change when the CODEBOOK or FIT options do.
$(OUT)/.CODEBOOK $(OUT)/.FIT: $(OUT)/.%: FORCE
	@mkdir -p $(@D)
	@echo $(call shell_quote,$($*)) | cmp -s - $@ || echo $(call shell_quote,$($*)) > $@

$(OUT)/codebook.npz: $(OUT)/features/manifest.json $(OUT)/.CODEBOOK
	$(VWLDA) codebook $(<D) -o $@ $(CODEBOOK)

$(OUT)/words.parquet: $(OUT)/features/manifest.json $(OUT)/codebook.npz
	$(VWLDA) words $(<D) --codebook $(OUT)/codebook.npz -o $@

$(OUT)/model.npz: $(OUT)/words.parquet $(OUT)/.FIT
	$(VWLDA) fit $< -o $@ $(FIT)

$(OUT)/parts.csv: $(OUT)/model.npz $(OUT)/words.parquet
	$(VWLDA) infer $^ -o $@

$(OUT)/report.html: $(OUT)/model.npz $(OUT)/words.parquet
	$(VWLDA) report $^ -o $@

$(OUT)/summary.txt: $(OUT)/model.npz $(OUT)/words.parquet
	@if $(VWLDA) info $< | grep '^classes:' > /dev/null; then \
		$(VWLDA) classify $^ -o $(OUT)/predictions.csv --metrics $(OUT)/metrics.json; \
	else \
		[ ! -e $(OUT)/predictions.csv ] || mv $(OUT)/predictions.csv $(OUT)/predictions.old.csv; \
		rm -f $(OUT)/metrics.json; \
		echo 'No classes, so no accuracy. The parts are in $(OUT)/report.html'; \
	fi > $@
