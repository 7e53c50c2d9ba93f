"""Which masks each block holds, and how many of them each step commits."""

from dataclasses import dataclass

import numpy as np

USUAL_STEPS = 64


@dataclass(frozen=True)
class Block:
    positions: np.ndarray
    counts: list[int]  # for each step


def plan_blocks(masks: np.ndarray, steps: int | None, block: int) -> list[Block]:
    """Blocks are runs of `block` positions from the first mask, and share the steps equally.

    Each takes at least one step, and at most one for each of its masks.
    """
    if not len(masks):
        return []
    steps = steps or max(USUAL_STEPS, -(-len(masks) // 2))
    blocks = np.split(masks, np.flatnonzero(np.diff((masks - masks[0]) // block)) + 1)
    # Deal the steps out in rounds, left to right.
    turns = sorted((turn, n) for n, rows in enumerate(blocks) for turn in range(len(rows)))
    shares = np.bincount([n for _, n in turns[: max(steps, len(blocks))]])
    return [
        Block(rows, [len(part) for part in np.array_split(rows, share)])
        for rows, share in zip(blocks, shares, strict=True)
    ]
