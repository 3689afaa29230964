"""`model.hf: ID_OR_FOLDER`"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from shardsim import dtypes, nn
from shardsim.common.tensor import Tensor
from shardsim.errors import FileError
from shardsim.graph import trace
from shardsim.graph.ir import Spec, Value
from shardsim.interop import from_torch
from shardsim.jobs.data import Input, data_files
from shardsim.jobs.job import Job
from shardsim.jobs.workload import Workload
from shardsim.models.supervised import CrossEntropy
from shardsim.runtime import host

_KEY = "model.hf"
_DEFAULT_SEQ = 128


def workload(job: Job) -> Workload:
    if not (find_spec("torch") and find_spec("transformers")):
        raise job.error(_KEY, "needs the extra [torch]: run `pip install 'shardsim[torch]'`.")
    from shardsim.interop.huggingface import Pretrained

    folder = job.path(_KEY, job.model.hf or "")
    model = Pretrained(folder if folder.is_dir() else job.model.hf or "")
    with _about_model(job):
        module = model.skeleton()
    given = _input(job, module)
    # A decoder beside an encoder reads the same tokens.
    names = [module.main_input_name, *["decoder_input_ids"] * model.config.is_encoder_decoder]
    imported: Any = from_torch(module, **dict.fromkeys(names, given.spec))
    net = _Repeating(imported, len(names)) if len(names) > 1 else imported
    with trace.tracing(trace.Trace()):
        result = net(Tensor(Value(given.spec)))
    shape = result[0].shape
    criterion: nn.Cell
    if result._fields[0].endswith("logits") and shape[-1] > 1:
        target, criterion = Input(Spec(shape[:-1], dtypes.int32), shape[-1]), CrossEntropy()
    else:
        target, criterion = Input(Spec(shape, dtypes.float32)), nn.MSELoss()
    files = data_files(job, classes=target.below)
    if files and files.is_text:
        files = data_files(job, text_length=given.spec.shape[-1])

    def load_weights() -> None:
        # A model too large for this host is never run, so nothing is downloaded for it.
        if sum(parameter.nbytes for parameter in net.get_parameters()) <= host.memory_bytes():
            with _about_model(job):
                imported.load(model.with_weights())

    return Workload(job, net, (given, target), criterion, files, load_weights=load_weights)


class _Repeating(nn.Cell):
    def __init__(self, net: nn.Cell, times: int) -> None:
        super().__init__(auto_prefix=False)
        self.net, self.times = net, times

    def construct(self, x: Tensor) -> Any:
        return self.net(*[x] * self.times)


def _input(job: Job, module: Any) -> Input:
    config, rows, model = module.config, job.train.global_batch, job.model
    is_text = module.main_input_name == "input_ids"
    for key in model.given("input_shape" if is_text else "seq"):
        raise job.error(f"model.{key}", f"this model reads {module.main_input_name}.")
    if is_text:
        config = config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or np.inf
        seq = model.seq or int(min(positions, _DEFAULT_SEQ))
        if seq > positions and not getattr(config, "rope_parameters", None):
            raise job.error("model.seq", f"this model has {positions} positions, not {seq}.")
        return Input(Spec((rows, seq), dtypes.int64), config.vocab_size)
    if config.is_encoder_decoder:
        cause = (
            f"it needs tokens beside {module.main_input_name}; use ms.from_torch in model.python."
        )
        raise job.error(_KEY, cause)
    shape = model.input_shape
    if shape is None and module.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = [getattr(config, "num_channels", 3), *np.broadcast_to(size, 2).tolist()]
    if shape is None:
        raise job.error(
            _KEY, f"set model.input_shape to one row's shape of {module.main_input_name}."
        )
    return Input(Spec((rows, *shape), dtypes.float32))


@contextmanager
def _about_model(job: Job) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise job.error(_KEY, str(error)) from None
