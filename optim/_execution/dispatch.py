"""Decides which executor updates each of Shampoo's buckets."""

import functools
import logging
from collections import defaultdict

from optim._algorithm.update_config import UpdateConfig
from optim._distributed.collectives import Exchange
from optim._distributed.distributor import Distributor
from optim._execution.batched import BatchedExecutor
from optim._execution.compiler import Compiler
from optim._execution.executor import Executor
from optim._execution.fused import FusedExecutor, get_unsupported_reason
from optim._execution.workspace import Workspace
from optim._state.bucket import Bucket

_log = logging.getLogger(__name__)


def create_shampoo_executors(
    configs: dict[Bucket, UpdateConfig],
    fused: bool,
    compiler: Compiler,
    workspace: Workspace,
    distributor: Distributor,
    exchanges: list[Exchange],
) -> list[Executor]:
    """Returns one fused executor per device if `fused` is set, and a batched one for all other buckets."""
    batched_configs, fallback_reasons = {}, {}
    fused_configs: defaultdict[object, dict[Bucket, UpdateConfig]] = defaultdict(dict)
    for bucket, config in configs.items():
        if not fused:
            batched_configs[bucket] = config
        elif reason := _get_fallback_reason(config, bucket, compiler, distributor):
            batched_configs[bucket], fallback_reasons[bucket] = config, reason
            _log_fallback_once(reason)
        else:
            fused_configs[bucket.key.device][bucket] = config
    return [
        *(FusedExecutor(device_configs, compiler, workspace) for device_configs in fused_configs.values()),
        BatchedExecutor(batched_configs, fallback_reasons, compiler, workspace, distributor, exchanges),
    ]


def _get_fallback_reason(
    config: UpdateConfig, bucket: Bucket, compiler: Compiler, distributor: Distributor
) -> str | None:
    if distributor.process_groups:
        return "the step is distributed"
    if not compiler.allows_custom_kernels():
        return "compile is not True, or a registered pass needs the step's graphs"
    return get_unsupported_reason(config, bucket)


@functools.cache
def _log_fallback_once(reason: str) -> None:
    _log.warning("fused=True falls back to the batched step: %s", reason)
