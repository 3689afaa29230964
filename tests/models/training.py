"""Training a small transformer under a plan, for the tests to compare with one device."""

import numpy as np

import shardsim as ms
from shardsim import nn
from shardsim.models.supervised import CrossEntropy, WithLoss
from shardsim.models.transformer import Transformer


def built(**model):
    """With weights large enough that attention and routing are far from uniform."""
    ms.set_seed(0)
    net = Transformer(**model)
    rng = np.random.default_rng(0)
    for parameter in net.trainable_params():
        parameter.set_data(parameter.asnumpy() + rng.normal(0, 0.2, parameter.shape))
    return WithLoss(net, CrossEntropy()).set_train()


def batch(net, rows, step=0):
    config = net.net.config
    return tuple(np.random.default_rng(step).integers(config.vocab, size=(2, rows, config.seq)))


def gradients(model, rows, backend="local", **how):
    net = built(**model)
    differentiate = ms.value_and_grad(net, None, net.trainable_params())
    with ms.plan(differentiate, *batch(net, rows), **how) as plan:
        loss, grads = plan.run(*batch(net, rows), backend=backend)
    return [x.asnumpy() for x in (loss, *grads)]


def trained(model, rows, optimizer, rate, steps=4, backend="local", **how):
    """The losses, the final weights and the plan."""
    net = built(**model)
    step = nn.TrainOneStepCell(net, optimizer(net.trainable_params(), rate))
    with ms.plan(step, *batch(net, rows), **how) as plan:
        losses = [float(plan.run(*batch(net, rows, i), backend=backend)) for i in range(steps)]
    return losses, [parameter.asnumpy() for parameter in net.trainable_params()], plan


def planned(model, rows, optimizer=nn.Adam, **how):
    ms.set_seed(0)
    net = WithLoss(Transformer(**model), CrossEntropy()).set_train()
    step = nn.TrainOneStepCell(net, optimizer(net.trainable_params(), 0.01))
    return ms.plan(step, *batch(net, rows), **how)
