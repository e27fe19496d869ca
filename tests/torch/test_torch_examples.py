"""The examples, on small data made here. Those that compare with one process fail by themselves."""

import gzip
import json
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import sklearn.datasets  # noqa: F401 (or each rank would)
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch_ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder, *arguments):
    def body(rank):
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [name, *map(str, arguments)]
        with open(folder / f"{rank}.out", "w") as output, redirect_stdout(output):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    run_ranks(2, body, backend=None)
    return (folder / "0.out").read_text()


def test_digits_are_learnt_over_shared_memory(tmp_path):
    output = run_example("digits.py", tmp_path, "--steps", 100)
    assert "oarlock over shared memory" in output
    assert float(re.search(r"^oarlock +([\d.]+)%", output, re.MULTILINE)[1]) > 90


def test_fashion_mnist_matches_one_process(tmp_path):
    labels = torch.arange(256, dtype=torch.uint8) % 10
    images = (torch.arange(28 * 28) % 10 == labels[:, None]).to(torch.uint8) * 255
    for part in ("train", "t10k"):
        for name, header, data in [("images-idx3", 16, images), ("labels-idx1", 8, labels)]:
            content = gzip.compress(bytes(header) + data.numpy().tobytes())
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(content)
    output = run_example("fashion_mnist.py", tmp_path, "--data", tmp_path, "--steps", 30)
    assert "the weights equal one process's" in output
    assert "Accuracy under oarlock: 100.0%" in output


def test_tensor_parallel_decoding_matches_one_process(tmp_path):
    width, words = 16, [f"w{index}" for index in range(11)]
    layers = {
        "ln_1": [width],
        "ln_2": [width],
        "attn.c_attn": [width, 3 * width],
        "attn.c_proj": [width, width],
        "mlp.c_fc": [width, 4 * width],
        "mlp.c_proj": [4 * width, width],
    }
    shapes = {f"h.0.{name}": shape for name, shape in layers.items()} | {"ln_f": [width]}
    shapes |= {"wte": [len(words), width], "wpe": [64, width]}
    torch.manual_seed(0)
    weights = {f"{name}.weight": torch.randn(shape) / 2 for name, shape in shapes.items()}
    weights |= {f"{name}.bias": torch.randn(shape[-1]) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = {"n_layer": 1, "n_head": 4, "n_positions": 64, "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": len(words)}))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    arguments = ["--model", tmp_path, "--prompt", "w1 w2 w3", "--rounds", 3]
    assert "The tokens equal one process's" in run_example(
        "tensor_parallel.py", tmp_path, *arguments
    )
