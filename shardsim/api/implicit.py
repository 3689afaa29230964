"""Calling a cell under a parallel context, where an input is one rank's batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsim import context
from shardsim.common.tree import map_tensors

if TYPE_CHECKING:
    from shardsim.api.plan import Plan


def is_parallel() -> bool:
    settings = context.parallel
    return settings.parallel_mode != "stand_alone" and settings.device_num > 1


def call(cell: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    settings = context.parallel
    whole = (tuple(inputs), dict(keywords))
    if (
        settings.parallel_mode in ("semi_auto_parallel", "auto_parallel")
        and not settings.full_batch
    ):
        ranks = settings.device_num // settings.pipeline_stages
        whole = map_tensors(
            lambda x: np.concatenate([np.asarray(x)] * ranks) if x.ndim else x, whole
        )
    return compiled(cell, *whole).run(*whole, backend=context.general.backend)


def compiled(cell: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> "Plan":
    """The plan for inputs as the graph sees them. It is kept while nothing it depends on changes."""
    from shardsim.api.plan import plan_for  # the planner is loaded only once it is needed
    from shardsim.api.request import setup_for
    from shardsim.api.tracing import abstract

    shapes = abstract((tuple(inputs), dict(keywords)))
    key = repr((shapes, context.parallel, context.general, cell._fingerprint()))
    plans = vars(cell).setdefault("_plans", {})
    if key not in plans:
        setup = setup_for(partial(_unpacked, cell), shapes)
        plans[key] = plan_for(replace(setup, request=replace(setup.request, split_inputs=False)))
    return plans[key]


def _unpacked(cell: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    return cell(*inputs, **keywords)
