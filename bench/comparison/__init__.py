"""The parts of compare.py.

A *peer* is another library. An *entrant* is a library at one setting, as a command line. A
*scenario* races entrants at several sizes, and reports a table.
"""
