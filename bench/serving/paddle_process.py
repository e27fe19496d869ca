"""Paddle 2.6's server, or its trainer, as a program for Paddle's own environment.

    paddle_process.py server SETTINGS
    paddle_process.py trainer SETTINGS DESCRIPTOR

The trainer runs the two operators that `sparse_embedding` compiles to, with no model, backward
pass or executor around them. It takes its orders from paddle_server.py, through the descriptor.
"""

import json
import os
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import paddle
from paddle.base import core

# client_flush looks only this often whether the pushes are done, and sleeps before its first look.
FLUSH_PERIOD_S = 0.1


def description(settings: dict) -> str:
    """What `fleet` would derive from a model with one embedding and plain SGD."""
    dim = settings["dim"]
    flags = " ".join(f"-{name}={value}" for name, value in settings["flags"].items())
    rule = f"""
        name: "SparseNaiveSGDRule" naive {{ learning_rate: {settings["lr"]} initial_range: 0 }}"""
    table = f"""downpour_table_param {{
        table_id: 0 table_class: "MemorySparseTable" type: PS_SPARSE_TABLE
        shard_num: {settings["shards"]} enable_sparse_table_cache: false
        accessor {{
            accessor_class: "SparseAccessor"
            fea_dim: {dim + 2} embedx_dim: {dim - 1} embedx_threshold: 0
            embed_sgd_param {{ {rule} }} embedx_sgd_param {{ {rule} }}
        }}
    }}"""
    return f"""
        init_gflags: "{flags}"
        worker_param {{ downpour_worker_param {{ {table} }} }}
        server_param {{ downpour_server_param {{ {table} service_param {{
            server_class: "BrpcPsServer" client_class: "BrpcPsClient" service_class: "BrpcPsService"
        }} }} }}"""


def operator(kind: str, inputs: dict[str, str], output: str, **attributes):
    program = core.ProgramDesc()
    call = program.block(0).append_op()
    call.set_type(kind)
    for name, variable in inputs.items():
        call.set_input(name, [variable])
    call.set_output("Outputs", [output])
    for name, value in attributes.items():
        call._set_attr(name, value)
    call.check_attrs()
    return core.Operator.create(call.serialize_to_string())


class Trainer:
    def __init__(self, fleet, dim: int) -> None:
        self.fleet, self.dim = fleet, dim
        self.scope, self.place = core.Scope(), paddle.CPUPlace()
        self.set("weight", np.zeros((1, dim), np.float32))
        self.set("shows", np.ones(1, np.float32))
        self.set("clicks", np.zeros(1, np.float32))
        self.rows = self.scope.var("rows").get_tensor()
        self.lookup = operator("distributed_lookup_table", {"Ids": "ids", "W": "weight"}, "rows")
        inputs = {"Ids": "sample", "Shows": "shows", "Clicks": "clicks"}
        self.update = operator("distributed_push_sparse", inputs, "gradients", size=dim, slots=[0])

    def set(self, name: str, array: np.ndarray) -> None:
        self.scope.var(name).get_tensor().set(array, self.place, zero_copy=True)

    def pull(self, keys: np.ndarray) -> None:
        """Leaves the result in `rows`."""
        self.set("ids", keys.reshape(-1, 1))
        self.lookup.run(self.scope, self.place)

    def push(self, keys: np.ndarray, gradients: np.ndarray) -> None:
        """Only queues the push."""
        # As one sample, since Paddle multiplies gradients by the number of samples.
        self.set("sample", keys.reshape(1, -1))
        self.set("gradients", gradients)
        self.update.run(self.scope, self.place)

    def obey(self, order: str, keys: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        start = time.perf_counter()
        if order == "read":
            self.pull(keys)
            return np.array(self.rows)
        if order == "push":
            self.push(keys, gradients)
        elif order == "flush":
            self.fleet.client_flush()
        elif order == "steps":
            for batch in keys:
                self.pull(batch)
                self.push(batch, gradients)
            self.fleet.client_flush()
            # The pushes ended within the last of its sleeps, which is left out whole.
            start += FLUSH_PERIOD_S
        return np.array(time.perf_counter() - start)


def main() -> None:
    role, settings = sys.argv[1], json.loads(sys.argv[2])
    fleet = core.DistFleetWrapper()
    address = ("127.0.0.1", settings["port"])
    hosts = [core.PSHost(*address, 0).serialize_to_string()]
    if role == "server":
        fleet.init_server(description(settings), hosts, 0, 1, [core.ProgramDesc()])
        fleet.run_server(*address)
        return
    fleet.init_worker(description(settings), hosts, 0)
    trainer, orders = Trainer(fleet, settings["dim"]), Connection(int(sys.argv[3]))
    try:
        while True:
            order, shape = orders.recv()
            keys = np.frombuffer(orders.recv_bytes(), np.int64).reshape(shape).copy()
            gradients = np.frombuffer(orders.recv_bytes(), np.float32).reshape(-1, trainer.dim)
            orders.send_bytes(trainer.obey(order, keys, gradients.copy()).tobytes())
    except EOFError:
        # Paddle's own ending would wait for a server that may be gone.
        os._exit(0)


if __name__ == "__main__":
    main()
