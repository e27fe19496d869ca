"""Runs entrants in turn, round after round, so that a noisy spell hits them all."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import distance
from .shell import Command, Unavailable, run

# After its trials, each library keeps at each size its best settings, if they are close.
FINALISTS, CLOSE = 2, 1.15

# Of trials and of rounds at one distance, so that one slow spell does not put a good setting out.
LAPS_MIN = 2

# With fewer rounds, none can be left out for the distance at which it ran.
SORTED_ROUNDS_MIN = 5


@dataclass(frozen=True)
class Entrant:
    """A library at one setting. Its command takes the flags of `oarlock bench`."""

    library: str
    command: Command
    setting: str = ""

    def __str__(self) -> str:
        return f"{self.library} ({self.setting})" if self.setting else self.library


@dataclass(frozen=True)
class Effort:
    rounds: int
    # How long one run times one size.
    seconds: float
    sizes: Sequence[int]
    # Whether each library's other settings are tried, or only its first.
    tune: bool


@dataclass(frozen=True)
class Timing:
    us: float
    setting: str = ""
    peak_memory_bytes: int = 0
    # Per call, in the direction that carried more.
    wire_bytes: float = 0


@dataclass
class Results:
    """For each library and size, the median round of its best setting."""

    timings: dict[str, dict[int, Timing]] = field(default_factory=dict)
    # What was left out, and why.
    notes: list[str] = field(default_factory=list)
    # The distance of the CPUs in these rounds, if they were sorted by it.
    distance_us: float = 0
    # The rounds at another distance, if every finalist had some.
    elsewhere: "Results | None" = None


@dataclass(frozen=True)
class Lap:
    """One run of an entrant, and the distance of the CPUs on either side of it."""

    entrant: Entrant
    sizes: Sequence[int]
    # Empty if the run failed.
    timings: dict[int, Timing]
    before_us: float
    after_us: float

    def ran_at(self, distance_us: float) -> bool:
        return all(distance.alike(us, distance_us) for us in (self.before_us, self.after_us))


def medians(laps: Sequence[Lap], distance_us: float = 0) -> Results:
    rounds: dict[tuple[Entrant, int], list[Timing]] = defaultdict(list)
    for lap in laps:
        for size, timing in lap.timings.items():
            rounds[lap.entrant, size].append(timing)

    results = Results(distance_us=distance_us)
    for (entrant, size), timings in rounds.items():
        median_us = statistics.median_low(timing.us for timing in timings)
        best = results.timings.setdefault(entrant.library, {})
        if size not in best or median_us < best[size].us:
            best[size] = next(timing for timing in timings if timing.us == median_us)
    return results


Measure = Callable[[Entrant, Sequence[int], float], dict[int, Timing]]


def measure(entrant: Entrant, sizes: Sequence[int], seconds: float) -> dict[int, Timing]:
    return {
        row["bytes"]: Timing(row["median_us"], entrant.setting, row.get("peak_memory_bytes", 0))
        for row in report(entrant, sizes, seconds)
    }


def report(entrant: Entrant, sizes: Sequence[int], seconds: float) -> list[dict[str, Any]]:
    """Runs an entrant once, and returns the object that it printed for each size."""
    flags = ("--sizes", ",".join(map(str, sizes)), "--seconds", str(seconds), "--json")
    output = run((*entrant.command, *flags), timeout_s=90)
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('{"op"')]
    # A launcher that does not match its library starts several jobs of one rank.
    if [row["bytes"] for row in rows] != list(sizes) or rows[0]["ranks"] < 2:
        raise Unavailable("it did not report each size once, for the whole job")
    return rows


class Race:
    def __init__(self, effort: Effort, measure: Measure = measure) -> None:
        self.effort = effort
        self.measure = measure
        self.libraries: list[list[Entrant]] = []
        self.trials: list[Lap] = []
        self.notes: list[str] = []
        self.sorts_laps = effort.rounds >= SORTED_ROUNDS_MIN
        # The latest reading. It stays 0 unless the laps are sorted.
        self.distance_us = 0.0

    def enter(self, settings: Iterable[Entrant]) -> None:
        """Adds one library. If `settings` raises Unavailable, that becomes a note."""
        try:
            self.libraries.append(list(settings)[: None if self.effort.tune else 1])
        except Unavailable as cause:
            self.notes.append(f"{cause}.")

    def run(self) -> Results:
        self.read_distance()
        laps = []
        for index in range(self.effort.rounds):
            order = -1 if index % 2 else 1
            for settings in self.libraries[::order]:
                while entrant := self.next_to_try(settings):
                    self.trials.append(
                        self.lap(entrant, self.effort.sizes, self.effort.seconds / 3)
                    )
                heats = list(self.finalists(settings, self.distance_us).items())[::order]
                laps += [self.lap(entrant, sizes, self.effort.seconds) for entrant, sizes in heats]

        results = medians(laps)
        if self.sorts_laps:
            distances_us = distance.prevailing([lap.before_us for lap in laps])
            if fair := [found for us in distances_us if (found := self.results_at(us, laps))]:
                results, *others = fair
                results.elsewhere = next(iter(others), None)
            else:
                self.notes.append("**The CPUs moved too often: do not trust these figures.**")
        results.notes = list(dict.fromkeys(self.notes))
        return results

    def next_to_try(self, settings: list[Entrant]) -> Entrant | None:
        """The best settings differ with the distance, so each is tried at each that comes up."""

        def begun(entrant: Entrant) -> list[Lap]:
            its = (trial for trial in self.trials if trial.entrant == entrant)
            return [trial for trial in its if distance.alike(trial.before_us, self.distance_us)]

        def is_due(entrant: Entrant) -> bool:
            steady = sum(trial.ran_at(self.distance_us) for trial in begun(entrant))
            return len(settings) > 1 and steady < LAPS_MIN and len(begun(entrant)) < 2 * LAPS_MIN

        return min(filter(is_due, settings), key=lambda it: len(begun(it)), default=None)

    def finalists(self, settings: list[Entrant], distance_us: float) -> dict[Entrant, list[int]]:
        """The sizes at which each setting is worth more time: all, if no trial has told."""
        trials = [it for it in self.trials if it.entrant in settings and it.ran_at(distance_us)]
        tried = {trial.entrant for trial in trials}
        chosen = {it: list(self.effort.sizes) for it in settings if it not in tried}
        for size in self.effort.sizes:
            times: dict[Entrant, float] = {}
            for trial in (it for it in trials if it.timings):
                least_us = times.get(trial.entrant, math.inf)
                times[trial.entrant] = min(trial.timings[size].us, least_us)
            for entrant in sorted(times, key=times.__getitem__)[:FINALISTS]:
                if times[entrant] <= min(times.values()) * CLOSE:
                    chosen.setdefault(entrant, []).append(size)
        return chosen

    def results_at(self, distance_us: float, laps: Sequence[Lap]) -> Results | None:
        """None unless every finalist ran there, since a library's best might be the missing one."""
        laps = [lap for lap in laps if lap.ran_at(distance_us)]
        counts = Counter((lap.entrant, size) for lap in laps for size in lap.sizes)
        for settings in self.libraries:
            for entrant, sizes in self.finalists(settings, distance_us).items():
                if any(counts[entrant, size] < LAPS_MIN for size in sizes):
                    return None
        entrants = [entrant for settings in self.libraries for entrant in settings]
        return medians(sorted(laps, key=lambda lap: entrants.index(lap.entrant)), distance_us)

    def lap(self, entrant: Entrant, sizes: Sequence[int], seconds: float) -> Lap:
        before_us = self.distance_us
        timings = self.attempt(entrant, sizes, seconds)
        self.read_distance()
        return Lap(entrant, sizes, timings, before_us, self.distance_us)

    def read_distance(self) -> None:
        if self.sorts_laps:
            self.distance_us = distance.read_us()

    def attempt(self, entrant: Entrant, sizes: Sequence[int], seconds: float) -> dict[int, Timing]:
        """A peer's failure is a note. Ours ends the comparison."""
        try:
            return self.measure(entrant, sizes, seconds)
        except Unavailable as cause:
            if entrant.library.startswith("oarlock"):
                raise SystemExit(f"{entrant} gave no result: {cause}") from None
            self.notes.append(f"A run of {entrant} gave no result: {cause}.")
            return {}
