# Each target sets up what it needs, in .venv. That takes Rust and Python 3.11 or later.
#
# On Linux, the default PyTorch package brings 5 GB of CUDA libraries. To get the CPU build from
# PyTorch's own index in its place, set UV_TORCH_BACKEND=cpu.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
TWO_RANKS := "$(BIN)/oarlock" run -n 2 -- "$(BIN)/python"

export VIRTUAL_ENV := $(VENV)
export PATH := $(BIN):$(PATH)
# Without cached bytecode, every rank would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo examples test test-system chaos network-tools lint format bench bench-torch install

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

# Needs root too. To repeat a run: make chaos CHAOS="--faults 1000 --seed 7"
chaos: network-tools install
	PYTHONPATH=tests "$(BIN)/python" -m chaos $(CHAOS)

network-tools:
	@test "$$(id -u)" = 0 || { echo "making network namespaces needs root" >&2; exit 1; }
	command -v ip && command -v nft || { apt-get update && apt-get install -y iproute2 nftables; }

lint: .venv/dependencies
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

format: .venv/dependencies
	cargo fmt --all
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
