"""The options of `read_response`, as one object for the readers."""

from dataclasses import dataclass, fields
from typing import ClassVar

from pcdyn.core.errors import option_error
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.responses.choosing import Choice


@dataclass(kw_only=True)
class Options:
    """What the user asked to read. `read_response` describes the fields."""

    time: str | int | None = None
    stimulus: Choice | None = None
    response: Choice | None = None
    condition: Choice | None = None
    time_unit: str | None = None
    sweep: Choice | None = None
    sweep_number: Choice | None = None
    sheet: str | None = None
    on: float | None = None
    off: float | None = None
    lowpass: float | LowPass | None = None
    highpass: float | HighPass | None = None

    is_evoked: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # The readers tell choices apart by their Python types, so NumPy's become lists and numbers.
        for field in fields(self):
            value = getattr(self, field.name)
            if hasattr(value, "tolist"):
                setattr(self, field.name, value.tolist())

        if self.on is None and self.off is not None:
            raise option_error("off= needs on=.")
        if self.on is not None and self.stimulus is not None:
            raise option_error("Give either stimulus= or on=, not both.")
        if self.sweep is not None and self.sweep_number is not None:
            raise option_error("Give either sweep= or sweep_number=, not both.")

    @property
    def needs_stimulus(self) -> bool:
        """Whether the stimulus must come from the file, because no step was given."""
        return self.on is None

    @property
    def chooses_sweeps(self) -> bool:
        """Whether the user said which sweeps to read, even if that is all of them."""
        return self.sweep is not None or self.sweep_number is not None


class EvokedOptions(Options):
    """The same options, given to `read_evoked`.

    The readers then keep channels apart, do without a stimulus, and let bad data through.
    """

    is_evoked = True
