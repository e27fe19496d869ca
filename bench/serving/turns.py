"""Choosing each entrant's best setting, and giving the entrants turns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from comparison.shell import say


@dataclass(frozen=True)
class Turn:
    seconds: float
    batches: int
    # The time of each batch, where a batch is over when its calls return.
    each_s: list[float] = field(default_factory=list)
    compactions: int = 0

    @property
    def mean_s(self) -> float:
        return self.seconds / self.batches


@dataclass
class Entrant:
    title: str
    # Each takes a turn, and checks its results.
    settings: Mapping[str, Callable[[], Turn]]
    best: str = ""
    turns: list[Turn] = field(default_factory=list)

    def warm_up(self) -> None:
        """Tries every setting, and then the three best again."""
        times = {name: take_turn().mean_s for name, take_turn in self.settings.items()}
        if len(times) > 1:
            for name in sorted(times, key=times.get)[:3]:
                times[name] = min(times[name], self.settings[name]().mean_s)
            tried = "; ".join(f"{name}: {1e3 * time:.2f}" for name, time in times.items())
            say(f"{self.title}, in milliseconds: {tried}")
        self.best = min(times, key=times.get)


def race(entrants: Mapping[str, Entrant], rounds: int) -> None:
    order = list(entrants.values())
    for entrant in order:
        entrant.warm_up()
    for _ in range(rounds):
        order = order[1:] + order[:1]
        for entrant in order:
            entrant.turns.append(entrant.settings[entrant.best]())


def winning_settings(entrants: Mapping[str, Entrant]) -> list[str]:
    winners = [f"{each.title}: {each.best}." for each in entrants.values() if each.best]
    return [" ".join(["Settings.", *winners])] if winners else []
