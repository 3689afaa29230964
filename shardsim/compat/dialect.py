"""How calls become plans under the alias."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from shardsim import context
from shardsim.api import implicit
from shardsim.api.implicit import Call
from shardsim.api.plan import Plan, plan_for
from shardsim.api.request import Setup, setup_for
from shardsim.api.tracing import abstract
from shardsim.compat import rules
from shardsim.compat.names.custom import standing_in
from shardsim.compat.translate import translate
from shardsim.compat.verification import Verification
from shardsim.compat.virtual import with_virtual_output


class MindSporeCompiler(implicit.Compiler):
    """Translates MindSpore's odd strategies, and on request applies its rules and verifies."""

    def __init__(self, is_strict: bool, verification: Verification | None) -> None:
        self.is_strict, self.verification = is_strict, verification

    def mode_for(self, net: Callable[..., Any]) -> str:
        settings = context.parallel
        is_unmarked = self.is_strict and not getattr(net, "auto_parallel", False)
        return "stand_alone" if settings.is_planned and is_unmarked else settings.parallel_mode

    def is_alone(self, net: Callable[..., Any]) -> bool:
        """The rules hold for one device too."""
        return self.mode_for(net) == "stand_alone" if self.is_strict else super().is_alone(net)

    def plan(self, call: Call, setup: Setup, tensors: Sequence[Any]) -> Plan:
        is_planned = setup.request.mode in ("semi_auto", "auto")
        if self.is_strict and is_planned and not getattr(call.net, "training", False):
            is_evaluation = getattr(call.net, "phase", None) == "predict"
            setup = replace(setup, net=partial(with_virtual_output, setup.net, is_evaluation))
        with reviewed(setup, self.is_strict) as setup:
            if not (self.verification and is_planned):
                return plan_for(setup)
            probed, stand_ins = standing_in(setup)
            plan = plan_for(probed)
            self.verification.add(call, plan, tensors)
            return plan_for(setup) if stand_ins else plan  # the program never gets a stand-in


@contextmanager
def reviewed(setup: Setup, is_strict: bool) -> Iterator[Setup]:
    """The setup whose graph is read as MindSpore would read it."""
    if is_strict:
        rules.check_context()
    with ExitStack() as undo:
        review = partial(rules.review, undo=undo) if is_strict else translate
        yield replace(setup, reviews=(*setup.reviews, review))


def check_rules(net: Callable[..., Any], *inputs: Any, **keywords: Any) -> None:
    """Raise what MindSpore 1.3 would, for the arguments of `ms.plan`."""
    with reviewed(setup_for(net, abstract(inputs), **keywords), is_strict=True) as setup:
        setup.trace(setup.request.parallel)


def is_strict() -> bool:
    return isinstance(implicit.compiler, MindSporeCompiler) and implicit.compiler.is_strict
