"""Turns the events that a step counts on the device into warnings and totals, without a host sync."""

import math
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optim._algorithm.state import FAILED_REFRESH
from optim._state.bucket import Bucket
from optim._validation import Options, describe_param

# A group's index, and a parameter's index in that group.
type ParamId = tuple[int, int]

_SKIPPED_MESSAGE = "Skipped an update of {}: the gradient was NaN, infinite or too large to square."
_MISSING_MESSAGE = "Skipped an update of {}: the gradient is missing on another rank."
_FAILED_MESSAGE = (
    "A new preconditioner for {} failed its check. The last valid one stays in use, or the unpreconditioned "
    "direction if there is none, and the next refresh retries with more damping. If this keeps happening, "
    "increase `damping` or `eps`."
)
_STEPS_BETWEEN_GPU_READS = 4
_MAX_LISTED_NAMES = 5


class NumericalWarning(RuntimeWarning):
    """An update was skipped, or a preconditioner could not be refreshed."""


class StatusMonitor:
    def __init__(self) -> None:
        self.skipped_update_count = 0
        self.failed_refresh_count = 0
        self._step_count = 0
        self._unread_buckets: dict[Bucket, None] = {}
        # Each read has its buckets, their status on the host, and on a GPU the event that ends the copy.
        self._pending_reads: deque[tuple[list[Bucket], Tensor, Any]] = deque()
        # For each warning's message, the consecutive skipped updates of each parameter.
        self._streaks: defaultdict[str, dict[ParamId, int]] = defaultdict(dict)

    def poll(self, buckets: Iterable[Bucket], param_groups: list[Options]) -> None:
        """Call it after each step. It reports the events that have reached the host."""
        self._unread_buckets.update((bucket, None) for bucket in buckets if "status" in bucket.state)
        self._start_reads(include_gpus=self._step_count % _STEPS_BETWEEN_GPU_READS == 0)
        self._step_count += 1
        self._finish_reads(param_groups, wait=False)

    def flush(self, param_groups: list[Options]) -> None:
        """Waits for the devices, so that the totals include every step so far."""
        self._start_reads(include_gpus=True)
        self._finish_reads(param_groups, wait=True)

    def record_missing_grads(self, param_ids: list[ParamId], param_groups: list[Options]) -> None:
        """Takes the parameters that this step skips because another rank has no gradient for them."""
        self._record_skips(
            _MISSING_MESSAGE, dict.fromkeys(param_ids, 1), self._streaks[_MISSING_MESSAGE], param_groups
        )

    def _start_reads(self, include_gpus: bool) -> None:
        buckets_by_device = defaultdict(list)
        for bucket in list(self._unread_buckets):
            if include_gpus or bucket.key.device.type == "cpu":
                buckets_by_device[bucket.key.device].append(bucket)
                del self._unread_buckets[bucket]
        for device, buckets in buckets_by_device.items():
            statuses = [bucket.state["status"] for bucket in buckets]
            status, event = torch.cat(statuses), None
            if device.type != "cpu":
                status = status.to("cpu", non_blocking=True)
                event = torch.accelerator.current_stream(device).record_event()
            elif not (status.any() or self._streaks[_SKIPPED_MESSAGE]):
                continue
            torch._foreach_zero_(statuses)
            self._pending_reads.append((buckets, status, event))

    def _finish_reads(self, param_groups: list[Options], wait: bool) -> None:
        while self._pending_reads:
            buckets, status, event = self._pending_reads[0]
            if event and wait:
                event.synchronize()
            elif event and not event.query():
                return
            self._pending_reads.popleft()
            if status.any() or self._streaks[_SKIPPED_MESSAGE]:
                self._record_status(buckets, status, param_groups)

    def _record_status(self, buckets: list[Bucket], status: Tensor, param_groups: list[Options]) -> None:
        param_ids = [(bucket.group_index, block.param_index) for bucket in buckets for block in bucket.blocks]
        skip_counts: dict[ParamId, int] = {}
        failure_counts: Counter[ParamId] = Counter()
        for param_id, value in zip(param_ids, status.flatten().tolist(), strict=True):
            failure_count, skip_count = divmod(value, FAILED_REFRESH)
            if skip_count:  # all blocks of a parameter are skipped together
                skip_counts[param_id] = max(skip_count, skip_counts.get(param_id, 0))
            if failure_count:
                failure_counts[param_id] += failure_count
        self.failed_refresh_count += failure_counts.total()
        self._record_skips(_SKIPPED_MESSAGE, skip_counts, param_ids, param_groups)
        _warn(_FAILED_MESSAGE, failure_counts, param_groups)

    def _record_skips(
        self,
        message: str,
        counts: dict[ParamId, int],
        observed: Iterable[ParamId],
        param_groups: list[Options],
    ) -> None:
        """Warns at a parameter's 1st, 10th, 100th, ... consecutive skip. Other `observed` streaks end."""
        self.skipped_update_count += sum(counts.values())
        streaks = self._streaks[message]
        for param_id in set(observed) - counts.keys():
            streaks.pop(param_id, None)
        by_threshold = defaultdict(list)
        for param_id, count in counts.items():
            old_length = streaks.get(param_id, 0)
            streaks[param_id] = old_length + count
            if old_length < (threshold := 10 ** int(math.log10(old_length + count))):
                by_threshold[threshold].append(param_id)
        for threshold, param_ids in by_threshold.items():
            # Python shows a repeated message only once, so a reminder needs its own text.
            suffix = f" This has happened at least {threshold} times." if threshold > 1 else ""
            _warn(message + suffix, param_ids, param_groups)


def _warn(message: str, param_ids: Iterable[ParamId], param_groups: list[Options]) -> None:
    """Does nothing without parameters. `message` has a `{}` for their names."""
    if names := [describe_param(param_groups[group], group, index) for group, index in sorted(param_ids)]:
        listed = ", ".join(names[:_MAX_LISTED_NAMES])
        if len(names) > _MAX_LISTED_NAMES:
            listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
        warnings.warn(message.format(listed), NumericalWarning, stacklevel=2)
