"""Advancing a chunk a little at a time, so that it can report, save itself or stop in between."""

import dataclasses
import time
from collections.abc import Iterator

import jax
import numpy as np

from jaxrl.core.batches import Batch
from jaxrl.engine.backends import Backend
from jaxrl.engine.loop import Carry

# Long enough to hide a dispatch, and short enough for a progress bar and for Ctrl-C.
_SEGMENT_SECONDS = 0.25
# Steps between looks at whether a quota of episodes is met, at first.
_MIN_STEPS = 16
_MAX_UPDATES = 2**30


@dataclasses.dataclass
class SegmentTimer:
    """Cuts work into segments of about a quarter of a second, of `updates` updates. The cuts change no result."""

    backend: Backend
    updates: int = 1

    def _advance(self, setups: Batch, carry: Carry, count: int) -> tuple[Carry, float]:
        """And how many such segments would fit in the time that one should take."""
        began = time.perf_counter()
        carry = jax.block_until_ready(self.backend.advance(setups, carry, np.int32(count)))
        return carry, _SEGMENT_SECONDS / (time.perf_counter() - began)

    def run(self, setups: Batch, carry: Carry, most: int) -> tuple[Carry, int]:
        """Advance by at most `most` updates, and say by how many."""
        count = min(self.updates, most)
        carry, segments = self._advance(setups, carry, count)
        would_fit = int(count * segments)
        # A segment that was cut short is mostly dispatch, so it is no reason to make the others shorter.
        if count == self.updates or would_fit > self.updates:
            self.updates = max(1, min(would_fit, _MAX_UPDATES))
        return carry, count

    def until_quota(self, setups: Batch, carry: Carry) -> Iterator[Carry]:
        """Advance until every run has met its quota, giving each segment's result. Those that have stand still."""
        quota = np.asarray(setups.tree.quota)
        least_updates = -(-_MIN_STEPS // setups.tree.agent.collection.steps)
        updates_so_far = 0
        while np.any(np.array(carry.tally.episodes) < quota):
            if self.backend.stops_early:
                carry = self._run_while_needed(setups, carry)
            else:
                carry, done = self.run(setups, carry, least_updates + updates_so_far // 4)
                updates_so_far += done
            yield carry

    def _run_while_needed(self, setups: Batch, carry: Carry) -> Carry:
        """A segment in which runs stop by themselves. Its time is that of the updates that they did make."""
        before = np.array(carry.clock.low)
        carry, segments = self._advance(setups, carry, self.updates)
        made = np.mean(np.array(carry.clock.low) - before)
        self.updates = max(1, min(int(made * segments), _MAX_UPDATES))
        return carry
