"""The position in a sampler's stream of batches, which `Sampler` advances and `Loader` resumes from."""

from dataclasses import dataclass

type Position = tuple[int, int]  # (epoch, step)


@dataclass(slots=True)
class Cursor:
    """The position of the next batch to draw.

    A pass is one iteration over the sampler. It runs from the cursor to the end of the cursor's epoch.

    Attributes:
        epoch: The epoch of the current pass, or of the next pass if `started` is False.
        step: The next step within `epoch`. It equals the epoch's length after the last batch.
        started: Whether a pass has begun since the last `seek`. If so, the next pass takes the next epoch.
        is_initial: True until a pass begins or a state is loaded.
    """

    epoch: int = 0
    step: int = 0
    started: bool = False
    is_initial: bool = True

    @property
    def position(self) -> Position:
        """The pair `(epoch, step)`."""
        return self.epoch, self.step

    @property
    def next_pass_position(self) -> Position:
        """Where the next pass begins. The remainder of an abandoned pass is skipped."""
        return (self.epoch + 1, 0) if self.started else self.position

    def seek(self, epoch: int, step: int) -> None:
        """Make the next pass begin at this position."""
        self.epoch = epoch
        self.step = step
        self.started = False

    def start_pass(self) -> Position:
        """Record that a pass begins at the current position, and return that position."""
        self.started = True
        self.is_initial = False
        return self.position
