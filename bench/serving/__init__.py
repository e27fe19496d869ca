"""The parts of parameter_server.py.

A *store* holds the workload's rows: a local array, or a server with its client. An *entrant* is
one way to use a store. A *turn* is one entrant's part of a round.
"""
