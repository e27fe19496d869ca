"""Runs entrants in turn, round after round, so that a noisy spell hits them all."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from . import distance
from .shell import Command, Unavailable, run

# After the trial round, each library keeps at each size its best settings, if they are close.
FINALISTS, CLOSE = 2, 1.15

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
    # The rounds at another distance, if every library had some.
    elsewhere: "Results | None" = None

    def covers(self, other: "Results") -> bool:
        return all(
            self.timings.get(it, {}).keys() == other.timings[it].keys() for it in other.timings
        )


@dataclass(frozen=True)
class Lap:
    """One run of an entrant, and the distance of the CPUs on either side of it."""

    entrant: Entrant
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
        heats = [heat for settings in self.libraries for heat in self.finalists(settings).items()]
        laps = [
            self.lap(entrant, sizes, self.effort.seconds)
            for index in range(self.effort.rounds)
            for entrant, sizes in (heats if index % 2 == 0 else reversed(heats))
        ]
        results = medians(laps)
        if self.sorts_laps:
            usual, *others = (
                medians([lap for lap in laps if lap.ran_at(us)], us)
                for us in distance.prevailing([lap.before_us for lap in laps])
            )
            if usual.covers(results):
                usual.elsewhere = next((it for it in others if it.covers(results)), None)
                usual.timings = {library: usual.timings[library] for library in results.timings}
                results = usual
            else:
                self.notes.append("**The CPUs moved too often: do not trust these figures.**")
        results.notes = list(dict.fromkeys(self.notes))
        return results

    def finalists(self, settings: list[Entrant]) -> dict[Entrant, list[int]]:
        """Tries each setting briefly, and returns the sizes at which each is worth more time."""
        sizes = self.effort.sizes
        if len(settings) == 1:
            return {settings[0]: list(sizes)}
        # Twice, so that one slow spell does not put a good setting out.
        trials = [self.lap(it, sizes, self.effort.seconds / 3) for it in settings * 2]
        chosen: dict[Entrant, set[int]] = defaultdict(set)
        for us, size in product(distance.prevailing([it.before_us for it in trials]), sizes):
            times: dict[Entrant, float] = {}
            for trial in trials:
                if trial.timings and distance.alike(trial.before_us, us):
                    least_us = times.get(trial.entrant, math.inf)
                    times[trial.entrant] = min(trial.timings[size].us, least_us)
            for entrant in sorted(times, key=times.__getitem__)[:FINALISTS]:
                if times[entrant] <= min(times.values()) * CLOSE:
                    chosen[entrant].add(size)
        return {entrant: sorted(its_sizes) for entrant, its_sizes in chosen.items()}

    def lap(self, entrant: Entrant, sizes: Sequence[int], seconds: float) -> Lap:
        before_us = self.distance_us
        timings = self.attempt(entrant, sizes, seconds)
        self.read_distance()
        return Lap(entrant, timings, before_us, self.distance_us)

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
