"""A trainer that does what the manual says after an error: it repeats the push."""

import time

import oarlock
from harness.job import WAIT_LIMIT_S
from oarlock import ps

# A plain `Error` is a refusal, as for a full disk. `Mismatch` and `Aborted` would be bugs.
PASSING_ERRORS = oarlock.Timeout, oarlock.PeerLost, oarlock.Error
PAUSE_S = 0.02


class Trainer:
    """`declare(client)` returns its tables by name. Other keywords are those of `ps.connect`."""

    def __init__(self, addresses, declare, **options):
        self._addresses, self._declare, self._options = addresses, declare, options
        self._client = self._tables = None
        # Failed clients stay open, since nothing obliges a program to close them.
        self.failed_clients, self.error_count = [], 0
        self.call(lambda _: None)

    def push(self, table, keys, gradients):
        self.call(lambda tables: tables[table].push(keys, gradients))

    def call(self, function):
        """Calls `function(tables)` until it returns, with a new client if the last has failed."""
        deadline = time.monotonic() + WAIT_LIMIT_S / 2
        while True:
            try:
                if self._client is None:
                    self._client = ps.connect(self._addresses, **self._options)
                if self._tables is None:
                    self._tables = self._declare(self._client)
                return function(self._tables)
            except oarlock.Error as error:
                if type(error) not in PASSING_ERRORS or time.monotonic() > deadline:
                    raise
            self.error_count += 1
            if self._client is not None and has_failed(self._client):
                self.failed_clients.append(self._client)
                self._client = self._tables = None
            time.sleep(PAUSE_S)

    def close(self):
        """Returns whether it has left cleanly. A later call connects again."""
        client, self._client, self._tables = self._client, None, None
        is_clean = client is None or try_close(client)
        for failed in self.failed_clients:
            try_close(failed)
        return is_clean

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def try_close(client):
    try:
        client.close()
    except oarlock.Error:
        return False
    return True


def has_failed(client):
    try:
        client.tables()
    except oarlock.Error:
        return True
    return False
