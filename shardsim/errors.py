"""Every error that shardsim raises. Each also derives from the type that MindSpore would raise."""


class ShardsimError(Exception):
    """The base of all of shardsim's errors."""


class ArgumentError(ShardsimError, ValueError):
    """An argument or setting has a value that cannot be used."""


class ArgumentTypeError(ShardsimError, TypeError):
    """An argument, setting or tensor has the wrong type."""


class ShapeError(ShardsimError, ValueError):
    """An op was given tensors whose shapes do not fit."""


class SubscriptError(ShardsimError, IndexError):
    """A tensor was indexed with a key that does not fit it."""


class TraceError(ShardsimError, RuntimeError):
    """The model does something that a graph cannot record or differentiate."""


class PlanError(ShardsimError, RuntimeError):
    """No plan does what was asked for."""


class StrategyError(PlanError):
    """An op's strategy cannot be used."""


class FileError(ShardsimError, ValueError):
    """A file cannot be read or written, or holds something that cannot be used."""


class MismatchError(ShardsimError, RuntimeError):
    """A checkpoint does not fit the net that it is loaded into."""


class LimitError(ShardsimError, ValueError):
    """A stated limit, or the host's memory, would be exceeded."""


class RunError(ShardsimError, RuntimeError):
    """A kernel or a device failed while a program ran."""


class DeviceLostError(RunError):
    """An actor died or got stuck, and the state that lived on the devices is gone."""
