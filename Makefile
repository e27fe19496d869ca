# Each target sets up what it needs, in .venv. That takes Rust and Python 3.11 or later.
#
# On Linux, the default PyTorch package brings 5 GB of CUDA libraries. To get the CPU build from
# PyTorch's own index in its place, set UV_TORCH_BACKEND=cpu.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
TWO_RANKS := "$(BIN)/oarlock" run -n 2 -- "$(BIN)/python"

CARGO_FUZZ := .cache/bin/cargo-fuzz
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/src/bin/*.rs)))
FUZZ_LIMITS = -max_total_time=$(FUZZ_SECONDS) -timeout=30 -malloc_limit_mb=32 -rss_limit_mb=256 \
    -max_len=1024 -len_control=0 -verbosity=0 -print_final_stats=1

export VIRTUAL_ENV := $(VENV)
export PATH := $(BIN):$(PATH)
# Without cached bytecode, every rank would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo examples test test-system fuzz chaos network-tools lint format bench bench-torch install

demo: install
	$(TWO_RANKS) examples/digits.py

# Needs Debian's dataset-fashion-mnist, and downloads distilgpt2.
examples: install
	$(TWO_RANKS) examples/fashion_mnist.py
	$(TWO_RANKS) examples/tensor_parallel.py

test: lint install
	cargo test --workspace --locked
	"$(BIN)/pytest"

# Needs root: these tests make hosts out of network namespaces.
test-system: network-tools install
	"$(BIN)/pytest" tests/system
	$(MAKE) fuzz FUZZ_SECONDS=3

# Needs a C++ compiler. To run some targets only: make fuzz FUZZ_TARGETS="node link"
fuzz: $(CARGO_FUZZ)
	$(CARGO_FUZZ) build --dev --sanitizer none
	for target in $(FUZZ_TARGETS); do \
	    $(CARGO_FUZZ) run --dev --sanitizer none $$target -- $(FUZZ_LIMITS) || exit; \
	done

$(CARGO_FUZZ):
	CARGO_PROFILE_DEV_DEBUG=0 cargo install cargo-fuzz --version 0.13.2 --locked --debug --root .cache

# Needs root too. To repeat a run: make chaos CHAOS="--faults 1000 --seed 7"
chaos: network-tools install
	PYTHONPATH=tests "$(BIN)/python" -m chaos $(CHAOS)

network-tools:
	@test "$$(id -u)" = 0 || { echo "making network namespaces needs root" >&2; exit 1; }
	command -v ip && command -v nft || { apt-get update && apt-get install -y iproute2 nftables; }

lint: .venv/dependencies
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings --cfg fuzzing
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	RUSTFLAGS="--cfg fuzzing" cargo clippy --manifest-path fuzz/Cargo.toml --locked \
	    --no-default-features -- -D warnings
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

format: .venv/dependencies
	cargo fmt --all
	cargo fmt --manifest-path fuzz/Cargo.toml
	"$(BIN)/ruff" check --select I --fix .
	"$(BIN)/ruff" format .

bench: install
	"$(BIN)/python" bench/compare.py --save

bench-torch: install
	$(TWO_RANKS) bench/torch_all_reduce.py

install: .venv/dependencies
	"$(BIN)/maturin" develop --release --uv

.venv/dependencies: pyproject.toml | .venv/bin/uv
	"$(BIN)/uv" pip install --group dev
	touch $@

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet uv
