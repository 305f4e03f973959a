"""Presenting recordings to `train_column` block by block, and keeping track of the place."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

import pcdyn as pc
from pcdyn.camera import streaming
from pcdyn.camera.arguments import predictive_projections, projections
from pcdyn.camera.checkpoints import Checkpoint
from pcdyn.io.events.recording import EventRecording
from pcdyn.spiking.phases import Presentation, train_column


class Trainer:
    """Takes training from a checkpoint to its end. Only one block is in memory at a time.

    Each phase is `epochs` passes over the recordings. The order of a pass depends only on the seed
    and on its number, so a checkpoint's counters tell exactly what remains.

    Attributes:
        checkpoint: The latest place reached. It is replaced whole, so it is fit to save whenever
            training is interrupted.
        total: How many recordings are shown, over all passes.
    """

    def __init__(
        self, start: Checkpoint, recordings: list[EventRecording], epochs: int, seed: int
    ) -> None:
        self.checkpoint = start
        self._recordings = recordings
        self._seed = seed

        phases = 2 if predictive_projections(start.column) else 1
        self._shown_per_phase = epochs * len(recordings)
        self.total = phases * self._shown_per_phase

        # What `train_column` reported last, for the next checkpoint.
        self._column = start.column
        self._state = start.state

    def run(self, on_checkpoint: Callable[[Checkpoint], None]) -> None:
        """Train, and call `on_checkpoint` after each block and after each recording."""
        first_phase = self._presentations(self._shown_per_phase, on_checkpoint)
        self._train_phase(first=first_phase)
        second_phase = self._presentations(self.total, on_checkpoint)
        self._train_phase(second=second_phase)

    def _train_phase(
        self,
        first: Iterator[Presentation] | tuple[()] = (),
        second: Iterator[Presentation] | tuple[()] = (),
    ) -> None:
        """Use up the presentations of one phase, which is the first or the second."""
        column = self.checkpoint.column
        if any(part.active_rule is not None for part in projections(column).values()):
            train_column(
                column,
                first,
                second,
                dt=streaming.DT,
                state=self.checkpoint.state,
                on_presented=self._note_learning,
                weights_only=True,  # All else starts each recording afresh.
            )

        # `train_column` skips a phase in which nothing can learn. Its recordings are still read and
        # counted, so that the counters mean the same for every column.
        for _ in itertools.chain(first, second):
            pass

    def _note_learning(self, column: pc.Circuit, state: pc.State) -> None:
        self._column = column
        self._state = state

    def _presentations(
        self, until_shown: int, on_checkpoint: Callable[[Checkpoint], None]
    ) -> Iterator[Presentation]:
        """The blocks that remain until so many recordings have been shown.

        `train_column` asks for a block only when it has learned the one before. So the checkpoint
        moves on when this generator resumes.
        """
        for recording in self._remaining_recordings(until_shown):
            blocks_done = self.checkpoint.blocks  # This is above 0 only on resuming.
            for block in itertools.islice(streaming.blocks(recording), blocks_done, None):
                before = self.checkpoint
                yield Presentation(block.input, block.duration, continues=before.blocks > 0)
                self.checkpoint = Checkpoint(
                    column=self._column,
                    state=self._state,
                    shown=before.shown,
                    blocks=before.blocks + 1,
                    events=before.events + len(block.channels),
                )
                on_checkpoint(self.checkpoint)

            # The cells start the next recording at rest.
            self._state = None
            shown = self.checkpoint.shown + 1
            self.checkpoint = self.checkpoint._replace(state=None, shown=shown, blocks=0)
            on_checkpoint(self.checkpoint)

    def _remaining_recordings(self, until_shown: int) -> Iterator[EventRecording]:
        """The recordings from the checkpoint's on, in the random order of each pass."""
        count = len(self._recordings)
        first_pass, start = divmod(self.checkpoint.shown, count)
        for pass_number in range(first_pass, until_shown // count):
            order = np.random.default_rng([self._seed, pass_number]).permutation(count)
            for index in order[start:]:
                yield self._recordings[index]
            start = 0
