import numpy as np
import pytest

import shardsim as ms
from shardsim import Tensor, nn, ops, train
from tests.nn.helpers import assert_close, normal

X = normal(12, 4)
Y = (X[:, 0] > 0).astype(np.int32)
BATCHES = [(X[:6], Y[:6]), (X[6:], Y[6:])]


@pytest.fixture
def parallel():
    yield ms.context.set_auto_parallel_context
    ms.context.reset_auto_parallel_context()


class Rewinding:
    """A bare iterator that overstates its length."""

    def __init__(self, batches):
        self.batches = batches
        self.reset()

    def __iter__(self):
        return self.rest

    def reset(self):
        self.rest = iter(self.batches)

    def get_dataset_size(self):
        return 32


def classifier(**settings):
    ms.set_seed(0)
    net = nn.SequentialCell(nn.Dense(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dense(8, 2))
    optimizer = nn.Momentum(net.get_parameters(), 0.1, 0.9)
    return ms.Model(net, nn.CrossEntropyLoss(), optimizer, {"acc", "loss"}, **settings)


def losses(model, *arguments, **keywords):
    seen = []
    hook = train.LambdaCallback(
        on_train_step_end=lambda run: seen.append(run.original_args()["net_outputs"])
    )
    model.train(*arguments, callbacks=hook, **keywords)
    return [float(x[0] if isinstance(x, tuple) else x) for x in seen]


def test_it_learns_scores_and_predicts():
    model = classifier()
    model.train(20, Rewinding(BATCHES))
    logits = model.predict(X).asnumpy()
    assert (logits.argmax(1) == Y).all()
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(12), Y])
    assert model.eval(BATCHES) == pytest.approx({"acc": 1, "loss": loss}, abs=1e-6)


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "auto_parallel"])
@pytest.mark.parametrize("full_batch", [False, True])
def test_a_parallel_context_changes_no_result(mode, full_batch, parallel):
    alone = classifier()
    whole = BATCHES if full_batch else [(np.tile(x, (4, 1)), np.tile(y, 4)) for x, y in BATCHES]
    expected = losses(alone, 2, whole), alone.eval(whole)
    parallel(parallel_mode=mode, device_num=4, full_batch=full_batch)
    model = classifier()
    assert_close(losses(model, 2, BATCHES), expected[0])
    assert model.eval(BATCHES) == pytest.approx(expected[1], abs=1e-5)


def test_a_convolution_trained_on_labels_of_zero(parallel):
    """Each of 64 channels has 32 of the 2048 equal logits, so each weight's gradient is 1/64."""
    conv = nn.Conv2d(3, 64, 1, has_bias=True, weight_init="ones", bias_init="ones")
    mean = ops.ReduceMean().shard(((1, 1, 1, 8),))

    class Net(nn.Cell):
        def construct(self, x, labels):
            return nn.SoftmaxCrossEntropyWithLogits()(
                nn.Flatten()(mean(conv(x), -1)), labels
            ).mean()

    parallel(parallel_mode="auto_parallel", device_num=8)
    model = ms.Model(Net(), optimizer=nn.Momentum(conv.get_parameters(), 0.01, 0.9))
    assert losses(model, 1, [(ops.ones((1, 3, 32, 8)), ops.zeros((1, 2048)))]) == [0]
    for parameter in conv.weight, conv.bias:
        assert_close(parameter, np.full(parameter.shape, 1 - 0.01 / 64), 1e-7)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_mixed_precision_rounds_but_follows_float32(level):
    model = classifier(amp_level=level, loss_scale_manager=ms.FixedLossScaleManager(256))
    mixed, exact = losses(model, 2, BATCHES), losses(classifier(), 2, BATCHES)
    assert_close(mixed, exact, 1e-2)
    assert mixed != exact
    assert {p.dtype for p in model.predict_network.get_parameters()} == {ms.float32}


def test_level_o2_lowers_its_scale_until_nothing_overflows():
    model = classifier(amp_level="O2")
    seen = losses(model, 20, BATCHES[:1])
    assert seen[0] == seen[1] > seen[-1]
    assert 1 < float(model.train_network.scale_sense) < 2**24


def test_sink_size_cycles_through_the_data():
    cycled = losses(classifier(), 2, Rewinding(BATCHES), dataset_sink_mode=True, sink_size=3)
    assert cycled == losses(classifier(), 3, BATCHES)


def test_hooks_of_both_generations_fire_in_order_until_one_stops_the_run():
    events = []

    class Recorder(train.Callback):
        def step_end(self, run_context):
            run = run_context.original_args()
            events.append((run.cur_epoch_num, run.cur_step_num))
            if run.cur_step_num == 5:
                run_context.request_stop()

        def on_eval_end(self, run_context):
            events.append(sorted(run_context.original_args().metrics))

    history = train.History()
    classifier().fit(9, BATCHES, BATCHES, 2, [Recorder(), history], initial_epoch=1)
    assert events == [(2, 3), (2, 4), ["acc", "loss"], (3, 5)]
    assert (history.epoch["epoch"], len(history.history["acc"])) == ([2, 3], 1)


def test_monitors_print(capsys):
    classifier().train(1, BATCHES, [train.LossMonitor(2), train.TimeMonitor()])
    loss, time = capsys.readouterr().out.splitlines()
    assert loss.startswith("epoch: 1 step: 2, loss is ")
    assert time.startswith("Train epoch time: ")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: classifier().train(2, iter(BATCHES)), "gave no batch"),
        (lambda: classifier().train(0, BATCHES), "epoch must be at least 1"),
        (lambda: classifier().train(1, BATCHES, print), "expected a Callback"),
        (lambda: classifier().train(1, [(X * np.nan, Y)], train.LossMonitor()), "loss is nan"),
        (lambda: classifier(amp_level="O9"), "amp_level must be one of"),
        (lambda: ms.Model(nn.ReLU()).eval([Tensor(X)]), "give the Model metrics"),
        (lambda: ms.Model(nn.ReLU(), metrics={"acc"}), "need a loss_fn"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ms.ShardsimError, match=message):
        call()


def test_training_goes_on_in_training_mode_after_a_callback_has_evaluated():
    plain, watched = classifier(), classifier()
    plain.train(1, BATCHES)
    hook = train.LambdaCallback(on_train_step_end=lambda run: watched.eval(BATCHES))
    watched.train(1, BATCHES, hook)
    assert_close(watched.predict(Tensor(X)), plain.predict(Tensor(X)))
