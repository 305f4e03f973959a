"""One condition's signals as they would be recorded, by the fastest evaluator that is right."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pcdyn.fitting.acquisition import Acquisition
from pcdyn.fitting.evaluator import Evaluator, Response, Rows, Values
from pcdyn.fitting.filters import Filters
from pcdyn.fitting.free import SCALING
from pcdyn.fitting.solver import SolverEvaluator

# An unstable model's response can be finite, and still overflow in the products that follow.
_MAX_SUM_OF_SQUARES = 1e200


class Source(NamedTuple):
    """Where an observed signal's terms come from: every unit at these paths, through filters."""

    paths: tuple[str, ...]
    filters: Filters = Filters()


@dataclass(frozen=True)
class Recorder:
    """The terms of each observed signal at the sample times, as a function of own values.

    Attributes:
        sources: By observed signal.
        evaluators: The first is in use. Each of the others is slower, and copes with more.
        plain: Among those, any that runs the model just as `simulate` would.
        unsampled: The paths of more recordings, to be given at all times of the acquisition.
    """

    sources: dict[str, Source]
    acquisition: Acquisition
    evaluators: tuple[Evaluator, ...]
    plain: SolverEvaluator | None = None
    unsampled: tuple[str, ...] = ()

    def __call__(self, values: Values) -> Response:
        response = self.evaluators[0](values)
        if not np.isfinite(response.effort):
            return response
        terms = {}
        for name, (paths, filters) in self.sources.items():
            parts = [response.signals[path] for path in paths]
            rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            if _is_too_large(rows):
                return Response({}, np.inf)
            terms[name] = self.acquisition.sampled(rows, filters)

        whole = {path: response.signals[path] for path in self.unsampled}
        if any(map(_is_too_large, whole.values())):
            return Response({}, np.inf)
        return response._replace(signals=whole | terms)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample at each path."""
        return self.evaluators[0].shapes

    def term_names(self, signal: str) -> list[str]:
        """Each path of a signal, with an index for each unit. A function's terms are counted."""
        names = []
        for path in self.sources[signal].paths:
            name = "term" if path.startswith(SCALING) else path
            for index in np.ndindex(self.shapes[path]):
                names.append(f"{name}[{', '.join(map(str, index))}]" if index else name)
        return names

    @property
    def solver(self) -> SolverEvaluator:
        """The plain one. Every condition of `fit` has it."""
        assert self.plain is not None
        return self.plain

    def with_filters(self, signal: str, **changes: Any) -> "Recorder":
        """The same, with other fields in the `Filters` of one signal."""
        if signal not in self.sources:
            return self
        paths, filters = self.sources[signal]
        source = Source(paths, replace(filters, **changes))
        return replace(self, sources=self.sources | {signal: source})

    def finer(self) -> "Recorder | None":
        """One that is more exact, if this one approximates."""
        finer = self.evaluators[0].finer()
        if finer is None:
            return None
        return replace(self, evaluators=(finer, *self.evaluators[1:]))

    def sturdier(self) -> "Recorder | None":
        """One that may succeed where this one fails."""
        if len(self.evaluators) == 1:
            return None
        return replace(self, evaluators=self.evaluators[1:])


def _is_too_large(rows: Rows) -> bool:
    return not np.vdot(rows, rows) < _MAX_SUM_OF_SQUARES
