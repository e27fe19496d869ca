"""PyTorch's own tests of a backend, from its wheel: PYTHONPATH=tests python -m conformance -h"""
