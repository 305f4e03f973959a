"""All the epochs and averages of an EEG or MEG file, and the trials that the user chose of them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import option_error
from pcdyn.io.responses.choosing import Choice
from pcdyn.io.responses.eeg.block import Block
from pcdyn.io.responses.eeg.channels import channel_listing, channel_selectors, pick_channels
from pcdyn.io.responses.eeg.conditions import Condition, choose_conditions
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.trials import Trial, require_sample_limit


class EegRecording:
    """All that an EEG or MEG file holds."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        self._conditions = [Condition(block, key) for block in blocks for key in block.conditions]

    @property
    def condition_names(self) -> list[str]:
        return [condition.name for condition in self._conditions]

    @property
    def channel_names(self) -> list[str]:
        """The names of all blocks' channels, each once. A channel's position is its place here."""
        names = [channel.name for block in self.blocks for channel in block.channels]
        return list(dict.fromkeys(names))

    def trials(self, options: Options) -> list[Trial]:
        """A trial for each chosen epoch or average, as the mean of the chosen channels."""
        names = self.channel_names
        if options.response is not None:
            responses = channel_selectors(options.response, names)
        elif len(names) > 1:
            raise option_error("Choose a channel with response=: {}.", channel_listing(names))
        else:
            responses = names
        stimuli = [] if options.stimulus is None else channel_selectors(options.stimulus, names)

        trials = []
        for block, trial_names in self._chosen_trials(options.condition).items():
            trials += _read_trials(block, trial_names, responses, stimuli)
        return trials

    def _chosen_trials(self, choice: Choice | None) -> dict[Block, dict[int, str]]:
        """For each block, the names of its chosen trials by position. Each is taken once."""
        chosen: dict[Block, dict[int, str]] = {}
        for condition in choose_conditions(self._conditions, choice):
            for number, position in enumerate(condition.trials, 1):
                name = condition.name
                if len(condition.trials) > 1:
                    name += f", epoch {number}"
                chosen.setdefault(condition.block, {})[position] = name
        return chosen


def _read_trials(
    block: Block, names: dict[int, str], responses: list[str], stimuli: list[str]
) -> list[Trial]:
    """The trials of a block that have `names`. The other arguments select the channels."""
    positions = sorted(names)  # As in MNE, epochs stay in the order of their recording.
    picks = pick_channels(block, responses)
    _require_one_kind_and_unit(block, picks)
    response = _mean_over_channels(block, positions, picks)

    stimulus = None
    stimulus_unit = ""
    if stimuli:
        stimulus_picks = pick_channels(block, stimuli)
        if len(stimulus_picks) > 1:
            raise option_error(
                "stimulus= must name one channel, but matches {}.", len(stimulus_picks)
            )
        stimulus = _mean_over_channels(block, positions, stimulus_picks)
        stimulus_unit = block.channels[stimulus_picks[0]].unit

    filters = block.filters(picks)
    return [
        Trial(
            name=names[position],
            time=block.time,
            response=response[row],
            response_unit=block.channels[picks[0]].unit,
            stimulus=None if stimulus is None else stimulus[row],
            stimulus_unit=stimulus_unit,
            filters=filters,
        )
        for row, position in enumerate(positions)
    ]


def _require_one_kind_and_unit(block: Block, picks: list[int]) -> None:
    channels = [block.channels[pick] for pick in picks]
    kinds = sorted({channel.kind for channel in channels})
    if len(kinds) > 1:
        raise option_error(
            "The channels are of several kinds, which cannot be averaged: {}. "
            "Give response= one of those kinds, or names.",
            ", ".join(kinds),
        )
    if len({channel.unit for channel in channels}) > 1:
        raise option_error("The channels differ in unit. Give response= some that do not.")


def _mean_over_channels(
    block: Block, positions: list[int], picks: list[int]
) -> Float[np.ndarray, "trials n"]:
    """The mean of some channels in some trials, in the channels' unit."""
    require_sample_limit(len(positions) * len(picks) * len(block.time))
    scales = np.array([block.channels[pick].scale for pick in picks])
    values = block.read(positions, picks) * scales[:, None]
    return values.mean(axis=1)
