"""Which folders look like checkpoints inside, and are none of this run's.

A layout that goes by content also fits a checkpoint that the user brought in, or renamed to be rid of it. A run must
neither resume from such a folder nor prune it.
"""

import re
from collections.abc import Mapping

from trainflow.checkpoints.candidate import Candidate
from trainflow.checkpoints.checkpoint import Checkpoint
from trainflow.checkpoints.layouts import Layout
from trainflow.checkpoints.listing import PointerState, like

Found = tuple[Candidate, Checkpoint]


def strays(complete: Mapping[str, Found], pointers: Mapping[str, PointerState]) -> set[str]:
    """`complete` is by place, and `pointers` by file name."""
    by_content = {place: found for place, found in complete.items() if _goes_by_content(found[0].layout)}
    has_others = len(by_content) < len(complete)

    def is_stray(place: str, candidate: Candidate, checkpoint: Checkpoint) -> bool:
        assert candidate.layout.pointer
        pointer = pointers.get(candidate.layout.pointer.file)
        if pointer and re.fullmatch(like(pointer.text), place):
            return False
        if has_others or not pointer:
            return has_others
        if pointer.text not in complete:
            return pointer.text in place  # It was renamed, and the pointer was left as it was.
        # The trainer has saved an earlier step since, so it did not go on from this one.
        is_ahead = checkpoint.step > complete[pointer.text][1].step
        return is_ahead and (checkpoint.saved_at() or 0) < pointer.written

    return {place for place, found in by_content.items() if is_stray(place, *found)}


def _goes_by_content(layout: Layout) -> bool:
    return bool(layout.signs and layout.pointer)
