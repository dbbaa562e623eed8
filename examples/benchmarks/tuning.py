"""The learning rate search that gives every optimizer the same tuning."""

import math
from collections.abc import Callable

SEEDS = (0, 1, 2)


def search_learning_rate(
    compute_loss: Callable[[float], float], start: float, ratio: float
) -> dict[float, float]:
    """Moves from `start` by factors of `ratio`, until both neighbours of the best rate have been tried.

    Returns the loss by learning rate, in ascending order of the rate. A loss that is not finite is infinite.
    """
    losses: dict[int, float] = {}
    best = 0
    while untried := [power for power in (best, best + 1, best - 1) if power not in losses]:
        loss = compute_loss(start * ratio ** untried[0])
        losses[untried[0]] = loss if math.isfinite(loss) else math.inf
        best = min(losses, key=losses.__getitem__)
    return {start * ratio**power: loss for power, loss in sorted(losses.items())}
