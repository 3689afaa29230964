"""What an imported cell keeps of its module, and what the importer refuses."""

import copy

import numpy as np
import pytest

import shardsim as ms
from shardsim.interop import register_converter
from shardsim.interop.pytorch.converters import CONVERTERS

torch = pytest.importorskip("torch")
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Calling(torch.nn.Module):
    """A linear layer, and a function of it and the inputs."""

    def __init__(self, function):
        super().__init__()
        self.fc, self.function = torch.nn.Linear(4, 4), function

    def forward(self, *inputs, **keywords):
        return self.function(self.fc, *inputs, **keywords)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.asnumpy(), theirs.detach(), atol=1e-5)


def test_the_module_is_neither_run_nor_shared():
    module = Calling(lambda fc, x: fc(x))
    net, expected = ms.from_torch(module, X), module(X)
    module.function = None
    module.fc.weight.data.zero_()
    assert_close(net(X.numpy()), expected)


def test_keywords_and_nested_results():
    module = Calling(
        lambda fc, x, *, shift, times: {"y": [fc(x) * times + shift], "other": object()}
    )
    net = ms.from_torch(module, X, shift=X, times=2)
    expected = module(X, shift=-X, times=2)["y"][0]
    assert_close(net(X, times=2, shift=-X)["y"][0], expected)
    assert_close(net(X, -X, 2)["y"][0], expected)
    assert_close(net(X, -X, 3)["y"][0], module(X, shift=-X, times=3)["y"][0])
    assert net(X, X, 2)["other"] is None


def test_other_shapes_are_exported_anew_or_refused():
    module = Calling(lambda fc, x: fc(x).view(len(x), -1) / len(x))
    net = ms.from_torch(module, X)
    assert_close(net(X[:2].double().numpy()), module(X[:2]))
    with pytest.raises(ms.ShardsimError, match=r"from_torch.py:\d+: .* Calling on \(f32\[6,3\]\)"):
        net(X[:, :3])


def test_batch_norm_and_dropout_run_in_the_modules_mode():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5))
    net, twin = ms.from_torch(module, X), copy.deepcopy(module)
    with ms.plan(net, X.numpy(), devices=2) as plan:
        y = plan.run(X.numpy(), backend="local").asnumpy()
    assert 0 < np.count_nonzero(y) < y.size
    np.testing.assert_allclose(y[y != 0], 2 * twin[0](X).detach().numpy()[y != 0], atol=1e-5)
    for name, buffer in twin.named_buffers():
        assert_close(net.parameters_dict()[name], buffer)
    assert_close(net.set_train(False)(X), twin.eval()(X))
    assert module.training
    assert_close(ms.from_torch(twin, X).set_train()(X), twin(X))


def test_no_gradient_passes_through_no_grad():
    def function(fc, x):
        with torch.no_grad():
            target = fc(x).exp()
        return (fc(x) * target).sum()

    module = Calling(function)
    net = ms.from_torch(module, X)
    module(X).backward()
    assert_close(ms.grad(lambda: net(X), None, [net.fc.weight])()[0], module.fc.weight.grad)


def test_a_gradient_of_the_modules_own_is_not_lost_silently():
    class Rounding(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, grad: grad)

    with pytest.warns(UserWarning, match=r"Rounding.backward"):
        ms.from_torch(Calling(lambda fc, x: Rounding.apply(fc(x))), X)


def test_a_meta_module_plans_without_weights():
    with torch.device("meta"):
        module = torch.nn.Sequential(*(torch.nn.Linear(2**18, 2**18) for _ in range(2)))
        net = ms.from_torch(module, torch.empty(8, 2**18))
    plan = ms.plan(net, np.zeros((8, 2**18), np.float32), devices=8).to_dict()
    assert plan["estimate"]["peak_bytes"] > 2 * 4 * 2**36
    assert all(p.is_meta for p in module.parameters())


def test_a_meta_module_keeps_the_constants_of_its_forward():
    with torch.device("meta"):
        module = Calling(lambda fc, x: fc(x) * 0 + torch.tensor([1, 2, 3, 5], device=x.device))
    assert ms.from_torch(module, X)(X)[0].tolist() == [1, 2, 3, 5]


def test_strategy_files_and_cell_settings_find_members_by_name(tmp_path):
    net = ms.from_torch(Calling(lambda fc, x: fc(x)), X)
    (file := tmp_path / "cuts.yaml").write_text("ops: {fc.matmul: [[1, 3], [1, 1]]}")
    with pytest.raises(ms.ShardsimError, match=r"test_from_torch.py:\d+, fc.matmul"):
        ms.plan(net, X.numpy(), devices=3, strategy=file)
    net.fc.to_float(ms.float16)
    assert net(X).dtype == ms.float16


def test_all_unsupported_ops_are_listed_and_can_be_registered(monkeypatch):
    class Odd(torch.nn.Module):
        def forward(self, x):
            y = x.lgamma()
            return y + x.digamma() + x.lgamma(), x.nonzero().sum()

    with pytest.raises(ms.ShardsimError) as caught:
        ms.from_torch(torch.nn.Sequential(Odd()), X)
    line = Odd.forward.__code__.co_firstlineno + 1
    assert str(caught.value).splitlines()[:4] == [
        "The module uses 3 op(s) that cannot be imported:",
        f"  aten.lgamma at test_from_torch.py:{line} (0), test_from_torch.py:{line + 1} (0): "
        "it has no converter.",
        f"  aten.digamma at test_from_torch.py:{line + 1} (0): it has no converter.",
        f"  aten.nonzero at test_from_torch.py:{line + 1} (0): the shape of its result depends on "
        "a tensor's values.",
    ]
    assert "register_converter('aten.lgamma')" in str(caught.value)

    monkeypatch.setitem(CONVERTERS, "aten.hypot", None)  # removed again after the test
    register_converter(torch.ops.aten.hypot.default)(lambda x, y: (x * x + y * y).sqrt())
    module = Calling(lambda fc, x: fc(x).hypot(x))
    assert_close(ms.from_torch(module, X)(X), module(X))


def test_a_branch_on_a_value_names_its_line():
    def function(fc, x):
        return fc(x) if x.sum() > 0 else x

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(ms.ShardsimError, match=rf"(?s)test_from_torch.py:{line}: .*torch.where"):
        ms.from_torch(Calling(function), X)


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"takes a torch.nn.Module, not builtin"):
        ms.from_torch(torch.relu, X)
