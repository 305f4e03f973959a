"""What a study declares before it runs."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pcdyn import InputError
from pcdyn.support import unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Run = Mapping[str, Any]
"""What a study found on one seed: numbers, lists or text, and arrays under "details"."""


@dataclass(frozen=True)
class Measure:
    """A value to average over seeds.

    Attributes:
        key: Its key in a run.
        label: Its name in tables, with its unit.
        published: The figure to show beside ours.
        index: Which item to take, if the value is a list.
    """

    key: str
    label: str
    published: str | None = None
    index: int | None = None

    def values(self, runs: Sequence[Run]) -> list[float | None]:
        """The value in each run."""
        if any(self.key not in run for run in runs):
            raise unknown("measure", self.key, runs[0])

        values = [run[self.key] for run in runs]
        if self.index is not None:
            values = [None if value is None else value[self.index] for value in values]
        if not all(isinstance(value, int | float | None) for value in values):
            raise InputError(f"{self.key!r} is not a number. For a list, give Measure an index.")
        return values


@dataclass(frozen=True)
class Criterion:
    """A claim that is fixed beforehand. It passes only if it holds in every seed.

    Attributes:
        name: A short name, such as "A1".
        statement: The claim in words.
        test: Takes one run, and says whether the claim holds in it.
        published: The outcome to show beside ours.
        pooled: Give `test` the list of all runs instead, for a claim about them together.
        numbers: What decides it in each seed, by label: a key of the run, or a function of the run.
            Either may give a list. By default, the keys that `test` reads.
    """

    name: str
    statement: str
    test: Callable[[Any], Any]
    published: str | None = None
    pooled: bool = False
    numbers: Mapping[str, str | Callable[[Run], Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_valid = isinstance(self.numbers, Mapping) and all(
            isinstance(source, str) or callable(source) for source in self.numbers.values()
        )
        if not is_valid:
            raise InputError(
                f"The numbers of criterion {self.name!r} must give a key or a function of the run "
                'for each label, such as {"Accuracy": "decoding"}.'
            )


@dataclass(frozen=True, kw_only=True)
class Study:
    """An experiment: its settings, a run for one seed, and the criteria that judge the runs.

    Attributes:
        name: Names its records and files, so it has only letters, digits, "-" and "_".
        run: Called as ``run(seed, **settings)``, it returns a dictionary of numbers, lists or
            text. Arrays that only the figure needs go in a dictionary under the key "details".
            All its randomness must come from the seed.
        settings: The protocol's values.
        title: Its heading in the report.
        question: What it asks.
        answer: Takes the list of runs, and answers the question in a plain sentence or two.
        measures: The values to summarise. By default, every number that a run returns.
        criteria: The claims to judge.
        figure: Takes the list of runs, and returns a matplotlib figure.
        caption: What the figure shows.
        limits: What the results do not show.
        x64: Run in float64 and not float32, whatever the caller's JAX setting is.
        group: Studies of one group run a seed in one process, one after the other. They can then
            share a costly step, such as training, through `functools.lru_cache`.
    """

    name: str
    run: Callable[..., Run]
    settings: Mapping[str, Any] = field(default_factory=dict)
    title: str = ""
    question: str = ""
    answer: Callable[[Sequence[Run]], str] | None = None
    measures: Sequence[Measure] = ()
    criteria: Sequence[Criterion] = ()
    figure: "Callable[[Sequence[Run]], Figure] | None" = None
    caption: str = ""
    limits: Sequence[str] = ()
    x64: bool = False
    group: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]{1,100}", self.name):
            raise InputError(
                f'Name a study with up to 100 letters, digits, "-" and "_", not {self.name!r}.'
            )
        if self.answer is not None and not callable(self.answer):
            raise InputError("answer must be a function that takes the runs and returns text.")
        if isinstance(self.limits, str):
            raise InputError('limits must be a list of sentences, such as ["Only one input."].')

        any_seed = 0
        try:
            inspect.signature(self.run).bind(any_seed, **self.settings)
        except TypeError as error:
            raise InputError(
                f"Study {self.name!r} cannot call run(seed, **settings): {error}."
            ) from None

    def with_settings(self, name: str | None = None, /, **changes: Any) -> "Study":
        """A copy with other settings. Give it a new name to run it beside the original."""
        for key in changes:
            if key not in self.settings:
                raise unknown("setting", key, self.settings)

        settings = {**self.settings, **changes}
        return dataclasses.replace(self, name=name or self.name, settings=settings)


def without_details(run: Run) -> dict[str, Any]:
    """The part of a run that JSON can hold: all but the arrays for its figure."""
    return {key: value for key, value in run.items() if key != "details"}
