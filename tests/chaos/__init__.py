"""Random faults, inflicted on jobs of real processes that span hosts. It needs root.

    PYTHONPATH=tests python -m chaos --faults 1000 --seed 7

A job makes checked collectives, suffers a fault, shrinks and goes on, until too few ranks are left
and a new job takes its place. The run fails on a hang, a wrong value, survivors that disagree, a
false accusation, two live groups or a leftover. A seed and the number of jobs fix the faults, their
victims and the calls, but not the timing.

With `--network`, the faults are resets, outages, packet loss and restarts of proxies. The jobs have
the default timeouts and also push to a parameter server, and any error fails the run.

With `--servers`, a job is three parameter servers and three workers, which push to a table of each
mode and repeat what raises. The faults are kills, freezes, resets, full disks and power losses. The
run fails unless every checkpoint, and the tables at the end, have each push once on all servers.
"""
