"""Ranks are forked from this process, so Paddle must start no threads in it."""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
