import numpy as np
import pytest

from shardsim.errors import FileError
from shardsim.jobs.kinds import build_workload
from shardsim.jobs.training import train

JOB = "model: {python: 'net.py:build'}\nparallel: {devices: 3}\ntrain: {steps: 3}\n"
PRELUDE = """\
import numpy as np
from shardsim import nn
x, y = np.zeros((6, 4), np.float32), np.arange(6, dtype=np.int32) % 3
class Own(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc = nn.Dense(4, 3)
    def construct(self, x):
        return (self.fc(x) ** 2).mean()
def with_loss(how="mean"):
    return nn.WithLossCell(nn.Dense(4, 3), nn.SoftmaxCrossEntropyWithLogits(True, how))
def trainer(net):
    return nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1))
def build(width=3):
"""
ROWS = "".join(f"{i / 10},0.5,1,2,{i % 3}\n" for i in range(10))


@pytest.mark.parametrize(
    ("result", "overrides", "specs"),
    [
        ("nn.Dense(4, 3), x", [], "f32[6,4] i32[6]"),
        ("nn.Dense(4, 3), (x, y)", ["train.global_batch=9"], "f32[9,4] i32[9]"),
        (
            "nn.Dense(4, width)",
            ["model.input_shape=[4]", "model.args.width=1"],
            "f32[64,4] f32[64,1]",
        ),
        ("nn.Dense(4, 4), x, x", [], "f32[6,4] f32[6,4]"),
        ("nn.Dense(4, 3)", ["data.path=rows.csv"], "f32[64,4] i32[64]"),
        ("Own(), x", [], "f32[6,4]"),
        ("with_loss(), x, y", [], "f32[6,4] i32[6]"),
        ("with_loss()", ["data.path=rows.csv"], "f32[64,4] i32[64]"),
        ("with_loss('none'), x, y", [], "f32[6,4] i32[6]"),
        ("trainer(Own()), x", [], "f32[6,4]"),
        (
            "nn.SequentialCell([nn.Embedding(256, 4), nn.Dense(4, 256)])",
            ["data.path=book.txt", "model.input_shape=[5]", "train.global_batch=4"],
            "i32[4,5] i32[4,5]",
        ),
    ],
)
def test_each_convention_trains_as_on_one_device(job, result, overrides, specs):
    files = {"net_py": f"{PRELUDE}    return {result}", "rows_csv": ROWS, "book_txt": "abc" * 30}
    sharded = build_workload(job(JOB, *overrides, **files))
    assert " ".join(map(str, sharded.specs)) == specs
    before = sharded.net.trainable_params()[0].asnumpy()
    losses = train(sharded, "local").losses
    assert not np.array_equal(sharded.net.trainable_params()[0].asnumpy(), before)
    single = build_workload(job(JOB, *overrides, "parallel.devices=1"))
    np.testing.assert_allclose(losses, train(single, "local").losses, rtol=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return nn.Dense(4, wdth)", r"net\.py:15: NameError: .*wdth"),
        ("return (", r"net\.py:15: SyntaxError"),
        ("import no_such_module", r"net\.py:15: ModuleNotFoundError"),
        ("raise SystemExit(3)", r"net\.py:15: SystemExit"),
        ("net = Own(); del net.fc; return net, x", r"net\.py:9: AttributeError"),
        ("pass", r"job\.yaml:1: model.python: expected a Cell.*not NoneType"),
        ("return Own()", r"job\.yaml:1: model.python: the input's shape is unknown"),
        ("return Own(), x, x, x", r"Own.construct takes 1 inputs, and the job has 3"),
        ("return nn.ReLU(), x", r"no parameter to train"),
    ],
)
def test_errors_name_the_users_line(job, body, message):
    with pytest.raises(FileError, match=message):
        build_workload(job(JOB, net_py=f"{PRELUDE}    {body}"))


def test_a_misspelt_function_gets_a_suggestion(job):
    with pytest.raises(FileError, match=r"defines no 'biuld'\. Did you mean 'build'"):
        build_workload(job(JOB.replace("build", "biuld"), net_py=PRELUDE + "    pass"))
