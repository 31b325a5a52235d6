PYTHON ?= python3
TORCH ?= torch==2.11.*
VENV ?= .venv
CONDA ?= micromamba
JOBS ?= 2
CORE ?= core and not gpu
ARCH = $(shell uname -m)
PROFILE = release

SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find crates python -type f ! -name '*.pyc' ! -name '*.so')
PIP = $(VENV)/bin/python -m pip install --quiet --no-compile
PYTEST = -m pytest --numprocesses=$(JOBS)

# pip compiles nothing here, and each of the tests' many processes imports torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dist install lint test test-core test-conda test-full test-gpu bench bench-gpu
.PHONY: test-dist test-arm64

demo: install
	$(VENV)/bin/rankwatch drill recovery
	$(VENV)/bin/rankwatch report rankwatch-reports

install: $(VENV)/.installed

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade '$(TORCH)' --requirement requirements-dev.txt
	touch $@

# The wheel that the tests use needs this machine's glibc or a later one, and takes no zig to build.
build/.built: $(SOURCES) | $(VENV)/.tools
	rm -rf build
	$(VENV)/bin/maturin build --profile $(PROFILE) --locked --interpreter $(VENV)/bin/python --out build
	$(VENV)/bin/maturin sdist --out build
	touch $@

$(VENV)/.installed: build/.built $(VENV)/.tools
	$(PIP) --force-reinstall --no-deps build/*.whl
	touch $@

.venv-dist/.tools: requirements-dist.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

dist test-dist test-arm64: export PATH := $(abspath .venv-dist/bin):$(PATH)

# The sdist, and one wheel for every Python and for glibc 2.28 or later.
dist: .venv-dist/.tools
	.ci/build-wheel $(ARCH) dist --profile $(PROFILE)
	maturin sdist --out dist

lint: $(VENV)/.tools
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(VENV))/bin/python cargo clippy --locked --all-targets -- -D warnings
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

# All but the slow tests on torch 2.11, and on the newest torch those of the hooks and of State.
NEWEST = tests/test_coverage.py tests/test_delivery.py tests/fake_gpu tests/test_snapshot*.py
test: install
	cargo test --locked --workspace --exclude rankwatch-python
	$(VENV)/bin/python $(PYTEST) -m 'not gpu and not slow'
	$(MAKE) test-core VENV=.venv-newest TORCH=torch CORE='core and not gpu and not slow' FILES='$(NEWEST)'

test-core: install
	$(VENV)/bin/python $(PYTEST) -m '$(CORE)' $(FILES)

# conda-forge's torch is laid out otherwise than PyPI's, and built with another compiler.
.venv-conda/.tools:
	$(CONDA) create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		'pytorch>=2.8=cpu_generic*' python=3.12 numpy pip
	$(@D)/bin/python -m pip install --quiet pytest pytest-xdist safetensors torchdata
	touch $@

# This build has no NCCL for the fake GPU to stand under.
test-conda: build/.built .venv-conda/.tools
	.venv-conda/bin/python -m pip install --quiet --force-reinstall --no-deps build/*.whl
	.venv-conda/bin/python $(PYTEST) --ignore=tests/fake_gpu -m 'core and not gpu and not slow'

# Also the slow tests, such as the launchers, frameworks and soaks, and the core on the newest and
# the oldest torch, and on conda-forge's.
test-full: test
	CONDA=$(CONDA) .ci/full-needs
	$(PIP) --requirement requirements-full.txt
	$(VENV)/bin/python $(PYTEST) -m 'slow and not gpu'
	cargo test --locked --release -p rankwatch-core --test scale -- --ignored
	$(MAKE) test-core VENV=.venv-newest TORCH=torch
	$(MAKE) test-core VENV=.venv-oldest TORCH='torch==2.8.*'
	$(MAKE) test-conda

# These two run that wheel on glibc 2.28. TESTS holds other arguments for pytest.
test-dist test-arm64: TESTS = @tests/wheel-tests.txt
TEST_WHEEL = CONDA=$(CONDA) TORCH='$(TORCH)' .ci/test-wheel

test-dist: dist
	$(TEST_WHEEL) x86_64 --numprocesses=$(JOBS) $(TESTS)

# Rust and its library must be of one version, which conda does not always see to.
.venv-cross/.tools:
	$(CONDA) create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0 gxx_impl_linux-aarch64 \
		sysroot_linux-aarch64=2.28
	touch $@

CROSS = PATH="$(abspath .venv-cross/bin):$$PATH"
test-arm64: .venv-cross/.tools
	$(CROSS) TARGET_GCC=aarch64-conda-linux-gnu-gcc $(MAKE) dist ARCH=aarch64
	$(CROSS) $(TEST_WHEEL) aarch64 --numprocesses=$(JOBS) $(TESTS)

# GPU_PYTHON names a Python that already has rankwatch, torch, torchdata and pytest-xdist.
test-gpu:
	@nvidia-smi -L 2>/dev/null | grep GPU || \
		{ echo 'No NVIDIA GPU was found, so no GPU test has run.' >&2; exit 1; }
	$(if $(GPU_PYTHON),,$(MAKE) install)
	$(or $(GPU_PYTHON),$(VENV)/bin/python) $(PYTEST) -m 'gpu and not fills_gpu'
	$(or $(GPU_PYTHON),$(VENV)/bin/python) -m pytest -m fills_gpu

MODELS = $(VENV)/bin/python benchmarks/recovery.py --kills 3 --tools rankwatch rankwatch-script torchrun-alert
bench: install
	$(PIP) --requirement requirements-bench.txt
	$(VENV)/bin/python benchmarks/fault_latency.py
	$(VENV)/bin/python benchmarks/overhead.py
	$(VENV)/bin/python benchmarks/footprint.py
	$(VENV)/bin/python benchmarks/scale.py
	$(VENV)/bin/python benchmarks/check_cost.py
	$(VENV)/bin/python benchmarks/copy_cost.py
	$(VENV)/bin/python benchmarks/restore.py many
	$(VENV)/bin/python benchmarks/recovery_hosts.py
	$(VENV)/bin/python benchmarks/recovery.py --plot docs/progress.png
	for job in 124m compiled lora; do $(MODELS) --job $$job --ranks 2 --settling 10 || exit; done

bench-gpu: install
	$(VENV)/bin/python benchmarks/fault_latency.py --backend nccl --in-a-row 30
	$(VENV)/bin/python benchmarks/overhead.py --backend nccl
	$(VENV)/bin/python benchmarks/overlap.py
	$(VENV)/bin/python benchmarks/recovery.py --backend nccl --ranks 2 --every 0 \
		--tools rankwatch torchrun torchrun-tuned
	for job in 124m compiled; do $(MODELS) --backend nccl --job $$job --ranks 2 --settling 5 || exit; done
	$(MODELS) --backend nccl --job 1.5b --ranks 1 --settling 5
	$(VENV)/bin/python benchmarks/restore.py bandwidth
	$(VENV)/bin/python benchmarks/commit_cost.py
	$(VENV)/bin/python benchmarks/commit_cost.py --size 1.5b --batch 8 --parallel fsdp --steps 16
