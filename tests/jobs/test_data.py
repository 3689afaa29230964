import numpy as np
import pytest

from shardsim.errors import FileError
from shardsim.jobs.job import Job
from shardsim.jobs.kinds import build_workload

JOB = "model: {name: mlp, layers: 1}\nparallel: {devices: 2}\ndata: {path: rows.csv}\n"
# Each row's first value tells it apart, and decides its label.
ROWS = "a,b,label\n" + "".join(f"{i},0.5,{i % 3}\n" for i in range(10))


def test_epochs_cover_the_training_rows_and_never_the_test_rows(job):
    workload = build_workload(job(JOB, "train.global_batch=3", rows_csv=ROWS))
    inputs, labels = map(np.concatenate, zip(*map(workload.batch, range(8)), strict=True))
    epochs, held_out = inputs[:, 0].reshape(3, 8), workload.batches.test()[0][:, 0]
    assert all(sorted([*epoch, *held_out]) == list(range(10)) for epoch in epochs)
    assert list(epochs[0]) != list(epochs[1])
    np.testing.assert_array_equal(labels, inputs[:, 0] % 3)


@pytest.mark.parametrize("data", ["data={path: rows.csv}", "data="])
def test_a_batch_depends_on_seed_and_step_alone(job, data):
    first, second, other = (
        build_workload(job(JOB, data, f"train.seed={seed}", rows_csv=ROWS)) for seed in (1, 1, 2)
    )
    earlier = first.batch(0)[0]
    np.testing.assert_array_equal(first.batch(7)[0], second.batch(7)[0])
    assert not np.array_equal(first.batch(7)[0], earlier)
    assert not np.array_equal(first.batch(7)[0], other.batch(7)[0])


def test_mnist_is_shuffled_split_and_scaled():
    batches = build_workload(Job("lenet")).batches
    images, labels = batches.test()
    assert (images.shape, images.min(), images.max()) == ((1000, 1, 28, 28), 0, 1)
    assert np.bincount(labels).min() > 70
    assert len(batches.files.parts[0].inputs) == 4000


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.classes=2", "labels that are whole numbers from 0 to 1, and the data holds 2"),
        ("model.input_shape=[3]", r"shape \[2\], and the model takes \[3\]"),
        ("data.path=gone.csv", "--set data.path=gone.csv: data.path: there is no file"),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused(job, override, message):
    with pytest.raises(FileError, match=message):
        build_workload(job(JOB, override, rows_csv=ROWS)).batch(0)


def test_channels_last_is_not_scrambled_into_channels_first(job, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros((4, 12, 12, 3)), y=np.arange(4))
    text = "model: {name: lenet, input_shape: [3, 12, 12]}\nparallel: {devices: 1}\n"
    with pytest.raises(FileError, match=r"shape \[12, 12, 3\]"):
        build_workload(job(text, "data.path=d.npz")).batch(0)
