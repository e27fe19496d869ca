# Each target installs what it needs, in .venv and .cache. That takes Rust and Python 3.11 or later.
# CONTRIBUTING.md describes the targets. To spare Linux 5 GB of CUDA libraries, set
# UV_TORCH_BACKEND=cpu, which takes PyTorch from its own index.
PYTHON ?= python3
RANKS ?= 2
BACKEND ?= oarlock
SEEDS ?= 0..100000
FUZZ_SECONDS ?= 60
FUZZ_OPT_LEVEL ?= 1
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/src/bin/*.rs)))

PYTEST := .venv/bin/pytest
PIP := .venv/bin/uv pip install --quiet
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge
CARGO_TEST := cargo test --workspace --locked
TWO_RANKS := .venv/bin/oarlock run -n 2 -- .venv/bin/python
GPU_PYTHON := $(if $(PREBUILT),PYTHONPATH="$(CURDIR)/python" $(PYTHON),.venv/bin/python)
MANIFESTS := Cargo.toml fuzz/Cargo.toml examples/candle/Cargo.toml
DEBIAN_PACKAGES := iproute2 nftables e2fsprogs g++ qemu-user gcc-aarch64-linux-gnu \
    libc6-dev-arm64-cross slurm-wlm openmpi-bin mpich dataset-fashion-mnist runsc openssl
OS_TESTS := $(patsubst %,tests/test_%.py, \
    admission failures joining operations process rendezvous_port resources reuse shared shrink)
OS_INDEPENDENT := $(patsubst %,--ignore tests/%.py, \
    test_arguments test_package test_tensors system/test_doctor)
RELEASE_INDEPENDENT := $(patsubst %,--ignore tests/torch/test_torch_%.py, \
    advice causes command dlrm examples manual movielens mps tutorial)

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(CURDIR)/.cache/cargo-fuzz/bin:$(PATH)
# macOS would abort the tests' forked children.
export OBJC_DISABLE_INITIALIZE_FORK_SAFETY := YES
# Without cached bytecode, every rank would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

demo: install
	$(TWO_RANKS) examples/digits.py
examples: install .venv/group-paddle
	$(TWO_RANKS) examples/fashion_mnist.py
	$(TWO_RANKS) examples/tensor_parallel.py
	$(TWO_RANKS) examples/paddle_digits.py
movielens: install .venv/group-paddle
	for it in movielens paddle_movielens; do rm -rf .cache/$$it && .venv/bin/oarlock run -n 2 \
	    --servers 2 --server-dir .cache/$$it -- .venv/bin/python examples/$$it.py && \
	    .venv/bin/python examples/$$it.py --alone || exit; done
install: .venv/group-dev
	.venv/bin/maturin develop --release --uv

format: .venv/group-dev
	for it in $(MANIFESTS); do cargo fmt --all --manifest-path $$it || exit; done
	.venv/bin/ruff check --select I --fix . && .venv/bin/ruff format .
lint: .venv/group-dev
	for it in $(MANIFESTS); do cargo fmt --all --manifest-path $$it --check || exit; done
	.venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/mypy
	.venv/bin/python tests/import_cycles.py
	cargo clippy --workspace --all-targets --locked -- -D warnings
lint-all: lint .cache/actionlint
	.cache/actionlint/bin/actionlint
	for it in $(MANIFESTS); do RUSTFLAGS="--cfg fuzzing" cargo clippy --manifest-path $$it \
	    --workspace --all-targets --locked --target-dir target/lint -- -D warnings || exit; done

test: lint test-rust test-api test-python test-torch
test-rust:
	$(CARGO_TEST)
test-api api: install
	$(CARGO_TEST) --no-run --message-format=json-render-diagnostics | \
	    PYTHONPATH=tests .venv/bin/python -m surface $(if $(filter api,$@),--write)
test-python: install
	$(PYTEST) -n 2 --ignore tests/test_trace.py
	$(PYTEST) tests/test_trace.py # Alone, since they compare clocks to 0.2 ms.
test-torch: install
	$(PYTEST) -n 2 tests/torch

# Suites that mostly wait run two at a time. The recipes come last, since they change .venv.
test-system: root test-cross test-hosts test-install test-candle lint-all
	$(MAKE) --jobs=2 --output-sync test-rdma test-clusters test-portable test-paddle test-devices \
	    test-gpu conformance test-oldest test-older-torch
	$(MAKE) conformance BACKEND=replace
	$(MAKE) fuzz FUZZ_SECONDS=3 FUZZ_OPT_LEVEL=0
	$(MAKE) test-recipes
test-hosts: root debian-packages install .cache/seaweedfs
	$(PYTEST) tests/system
test-rdma: root debian-packages install
	$(PYTEST) tests/rdma
test-clusters: root debian-packages install .venv/group-paddle .venv/group-system
	$(PYTEST) tests/clusters
test-cross: debian-packages install .venv/group-paddle .venv/group-system .cache/rust
	$(PYTEST) tests/cross
test-paddle test-devices: install .venv/group-paddle
	$(PYTEST) tests/$(@:test-%=%)
test-install: install
	$(PYTEST) tests/install
test-recipes: install .venv/group-recipes
	$(PIP) --no-deps torchrec==1.9.2 # Its own dependencies include FBGEMM's build for GPUs.
	$(PYTEST) tests/recipes
test-gpu: $(if $(PREBUILT),,install)
	$(GPU_PYTHON) -m pytest tests/gpu
test-portable test-portable-all: export OARLOCK_PORTABLE := 1
test-portable: install
	$(CARGO_TEST) --lib --test api --test command
	$(PYTEST) -n 2 -m "not sweep" $(OS_TESTS)
test-portable-all: root debian-packages install .cache/seaweedfs
	$(CARGO_TEST) --lib --test api --test command
	$(PYTEST) -n 2 $(OS_INDEPENDENT) --ignore tests/test_trace.py
	$(PYTEST) tests/system $(OS_INDEPENDENT)
conformance: install
	PYTHONPATH=tests .venv/bin/python -m conformance --ranks $(RANKS) --backend $(BACKEND)
test-older-torch: install .cache/torch-2.14.1 .cache/torch-2.13.0
	for it in $(filter .cache/%,$^); do PYTHONPATH="$(CURDIR)/$$it" $(PYTEST) tests/torch \
	    -k "not a_mesh" $(RELEASE_INDEPENDENT) --ignore tests/torch/test_torch_scripts.py || exit; done
test-oldest: install .cache/oldest
	rm -rf .cache/wheel && .venv/bin/maturin build --release --quiet --out .cache/wheel
	$(PIP) --python .cache/oldest --group oldest --reinstall-package oarlock .cache/wheel/*.whl
	.cache/oldest/bin/python -m pytest -m "not sweep" tests/ps/test_ps_arguments.py \
	    tests/test_tensors.py tests/test_types.py tests/test_arguments.py tests/test_work.py
	.cache/oldest/bin/python -m pytest tests/torch $(RELEASE_INDEPENDENT)
	PYTHONPATH=tests .cache/oldest/bin/python -m conformance --backend oarlock
	PYTHONPATH=tests .cache/oldest/bin/python -m conformance --backend replace
test-candle: export CARGO_TARGET_DIR ?= $(CURDIR)/target
test-candle: debian-packages
	$(CARGO_TEST) --no-run --test command
	PATH="$$CARGO_TARGET_DIR/debug:$$PATH" cargo test --manifest-path examples/candle/Cargo.toml --locked
fuzz: .cache/cargo-fuzz
	for it in $(FUZZ_TARGETS); do CARGO_PROFILE_DEV_OPT_LEVEL=$(FUZZ_OPT_LEVEL) cargo fuzz run --dev \
	    --sanitizer none $$it -- -max_total_time=$(FUZZ_SECONDS) -timeout=30 -malloc_limit_mb=32 \
	    -rss_limit_mb=256 -max_len=1024 -len_control=0 -verbosity=0 -print_final_stats=1 || exit; done
soak:
	SEEDS=$(SEEDS) cargo test --release --locked -p oarlock-control -p oarlock-ps-proto --test simulation -- --nocapture
chaos: root debian-packages install
	PYTHONPATH=tests .venv/bin/python -m chaos $(CHAOS)

# RUSTC_BOOTSTRAP unlocks AddressSanitizer on a stable compiler. The skipped test leaks on purpose.
test-memory: install
	RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address $(CARGO_TEST) --target host-tuple \
	    --target-dir target/asan $(addprefix --exclude oarlock-,cli control device plan py verbs) \
	    --config profile.dev.opt-level=0 --config profile.dev.package.oarlock-control.opt-level=0 \
	    --lib --test api --test kernels -- --skip only_the_process_that_made_a_value_drops_it
	PYTHONMALLOC=malloc OPENBLAS_NUM_THREADS=1 .venv/bin/oarlock run -n 2 --servers 1 -- \
	    valgrind --quiet --fair-sched=yes --error-exitcode=1 \
	    --suppressions=tests/memory/python.supp .venv/bin/python tests/memory/job.py

bench: install
	.venv/bin/python bench/compare.py --save
bench-paddle: .venv/group-paddle
bench-torch bench-paddle: install
	$(TWO_RANKS) bench/$(@:bench-%=%)_all_reduce.py
bench-busy: install
	for it in 2 4 8; do .venv/bin/oarlock run -n $$it -- python bench/busy_cores.py $(BENCH) || exit; done
bench-outages: root debian-packages install
	.venv/bin/python bench/outages.py $(BENCH)
bench-bags: .venv/group-recipes
bench-ps bench-layers bench-bags: install
	.venv/bin/python bench/$(if $(@:bench-ps=),embedding_$(@:bench-%=%),parameter_server).py $(BENCH)
bench-gpu: $(if $(PREBUILT),,install)
	$(GPU_PYTHON) -m oarlock run -n 2 -- $(if $(PREBUILT),$(PYTHON),python) bench/gpu.py

root:
	@test "$$(id -u)" = 0 || { echo "making network namespaces needs root" >&2; exit 1; }
debian-packages:
	test $$(dpkg-query -Wf '$${Status}\n' $(DEBIAN_PACKAGES) | grep -c 'ok installed') = $(words $(DEBIAN_PACKAGES)) || \
	    { apt-get update && apt-get install -y --no-install-recommends $(DEBIAN_PACKAGES); }
.venv/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "set PYTHON to Python 3.11 or later")'
	$(PYTHON) -m venv .venv && .venv/bin/pip install --quiet uv
.venv/group-paddle .venv/group-recipes .venv/group-system: .venv/group-dev
.venv/group-%: pyproject.toml | .venv/bin/uv
	.venv/bin/uv pip install --group $* && touch $@
.cache/torch-%: | .venv/group-dev # They use the CUDA libraries of .venv, which lack one that 2.14 loads.
	$(PIP) --no-deps --target $@ torch==$* nvidia-curand
.cache/oldest:
	$(CONDA) --prefix "$(CURDIR)/$@" python=3.10
.cache/rust:
	$(CONDA) --prefix "$(CURDIR)/$@" rust=1.94.0 $(patsubst %,rust-std-%=1.94.0, \
	    aarch64-apple-darwin x86_64-apple-darwin aarch64-unknown-linux-gnu)
.cache/actionlint:
	$(CONDA) --prefix "$(CURDIR)/$@" actionlint=1.7.12
.cache/seaweedfs:
	$(CONDA) --prefix "$(CURDIR)/$@" seaweedfs=4.18
.cache/cargo-fuzz:
	cargo install --locked --debug --root $@ cargo-fuzz@0.13.2
.PHONY: api bench examples fuzz # The targets that share a folder's name.
