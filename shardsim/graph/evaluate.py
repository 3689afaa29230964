"""Calling a kernel: the one place, for eager runs and for every device."""

from collections.abc import Sequence

import numpy as np

from shardsim.dtypes import Array, DType, widened
from shardsim.errors import RunError
from shardsim.graph.op import Op, Shard


def call_kernel(op: Op, arrays: Sequence[Array], at: Shard, dtypes: Sequence[DType]) -> list[Array]:
    """The op's results on one shard. The caller silences NumPy's floating-point warnings."""
    operands = map(widened, arrays)
    result = op.kernel(*operands, at=at) if op.kernel_takes_shard else op.kernel(*operands)
    parts = result if isinstance(result, tuple | list) else (result,)
    results = [np.asarray(part, dtype) for part, dtype in zip(parts, dtypes, strict=True)]
    for array, region in zip(results, at.outputs, strict=True):
        if array.shape != region.shape:
            raise RunError(
                f"its kernel gave shape {array.shape} for a shard of shape {region.shape}. "
                "Check that infer, factors and kernel agree."
            )
    return results
