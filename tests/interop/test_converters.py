"""Each converter against PyTorch, in values, types and gradients. All cases share one export."""

import inspect

import numpy as np
import pytest

import shardsim as ms

torch = pytest.importorskip("torch")
F = torch.nn.functional

# A case's arguments name its operands. Each case has its own copies, and so its own gradients.
FLOATS = {
    "x": (3, 4), "y": (3, 4), "v": (4,), "u": (4,), "w": (5, 4), "b": (5,), "t": (2, 3, 4),
    "signal": (2, 4, 9), "image": (2, 4, 7, 6), "volume": (2, 2, 5, 4, 4),
    "k1": (6, 2, 3), "k2": (4, 2, 3, 2), "k3": (4, 1, 2, 3, 3),
    "q": (2, 4, 3, 5), "k": (2, 4, 3, 5), "kv": (2, 2, 3, 5), "long": (2, 4, 6, 5),
}  # fmt: skip
OTHERS = {
    "n": torch.tensor([[7, -7, 2, 0], [1, 5, -3, 9], [-8, 4, 6, -1]]),
    "i": torch.tensor([2, 0, 2]),
    "j": torch.tensor([[0, 2, 1, 1], [2, 1, 0, 0], [2, 0, 1, 2]]),
    "mask": torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]]).bool(),
}
attend = F.scaled_dot_product_attention


def written(x, key, new):
    x = x.clone()
    x[key] = new
    return x


def unary(name):
    return lambda x: getattr(torch, name)(x.sigmoid())


def reduce_into(how, own):
    return lambda x, j, y: x.scatter_reduce(0, j, y, how, include_self=own)


UNARY = """abs neg sign floor ceil round trunc reciprocal square sqrt rsqrt exp expm1 log log1p
    log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc
    isnan isinf isfinite"""
CASES = {name: unary(name) for name in UNARY.split()} | {
    "acosh": lambda x: torch.acosh(x.abs() + 1.5),
    "add with alpha": lambda x, v: (torch.add(x, v, alpha=2), torch.sub(x, v, alpha=3), 1 - x),
    "divide": lambda x, y, n: (x / y, n / 2, n // 2, torch.div(n, 2, rounding_mode="trunc")),
    "round quotient": lambda x, y: [torch.div(x, y, rounding_mode=m) for m in ("floor", "trunc")],
    "remainders": lambda x, y, n: (x % y, x.fmod(y), n % 3, n.fmod(3)),
    "powers": lambda x, y, n: (x**2, x**3, 2**x, x.abs() ** y, n**2),
    "compare": lambda x, y, n: (x < y, x <= 0, x > y, n >= 0.5, n == 2, n != 0),
    "logic": lambda mask, n: (~mask, ~n, n & 6, n | 1, n ^ 3, mask & (n > 0), mask.logical_xor(n)),
    "extremes": lambda x, y: (x.maximum(y), x.minimum(y), torch.atan2(x, y), torch.max(x, y)),
    "clamp": lambda x, y, n: (x.clamp(-0.5, 0.5), x.clamp(min=y), n.clamp(max=2), n.relu()),
    "choose": lambda x, y, mask: (
        x.where(mask, y),
        torch.where(mask, 1, 0),
        x.masked_fill(mask, 2),
    ),
    "promotion": lambda x, n, mask: (n * 0.5, mask + 1, mask * x, x.double() + x, n.int() + n),
    "narrow floats": lambda x, v: ((x.half() * v[0]).detach(), (x.bfloat16() * 2).detach()),
    "casts": lambda x, n: ((x * 3).long(), n.float(), n.bool(), n.type_as(x)),
    "detach": lambda x: x * x.detach(),
    "gates": lambda x: (F.relu(x), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.glu(x)),
    "hard gates": lambda x: [f(4 * x) for f in (F.relu6, F.hardtanh, F.hardswish, F.hardsigmoid)],
    "leaky": lambda x, v: (F.leaky_relu(x), F.prelu(x, v), F.elu(x), F.selu(x), F.celu(x, 2)),
    "soft": lambda x: (F.softplus(100 * x), F.softplus(x, 2, 1), F.mish(x), F.logsigmoid(x)),
    "sums": lambda t, mask: (t.sum(), t.sum((0, -1), True), t.mean(), t.mean(1), mask.sum(1)),
    "products": lambda x: (x.prod(), x.prod(0), x.cumprod(1)),
    "scans": lambda x, mask: (x.cumsum(0), mask.cumsum(-1), x.diff()),
    "largest": lambda x: (x.max(), x.amin(0), *x.max(1), *x.min(0, True), x.argmax(), x.argmin(1)),
    "any and all": lambda mask: (mask.any(), mask.any(1), mask.all(0, True)),
    "spread": lambda t: (t.var(), t.var(1, correction=0), t.std(-1), *torch.var_mean(t, 0)),
    "norms": lambda t: (t.norm(), t.norm(1, (0, 1)), F.normalize(t), t.logsumexp(1)),
    "rank": lambda x: (*x.sort(0, True), *x.topk(2), *x.topk(1, 0, False), x.argsort(stable=True)),
    "reshape": lambda t: (t.view(6, 4), t.flatten(1), t[None].squeeze(), t.unflatten(2, (2, 2))),
    "transpose": lambda t, x: (t.permute(2, 0, 1), t.transpose(0, -1), x.T, x.t(), t.movedim(0, 2)),
    "repeat": lambda x: (x.expand(2, -1, -1), x.repeat(2, 1, 2), x.repeat_interleave(2, 1)),
    "join": lambda x, y: (torch.cat([x, torch.zeros(0), y], -1), torch.stack([x, y], 1)),
    "split": lambda t: (*t.split(3, -1), *t.split([1, 2], 1), *t.chunk(2), *t.unbind(1)),
    "slice": lambda t: (t[1], t[:, -1], t[..., 1::2], t[:, 1:99], t.narrow(2, 1, 2)),
    "rearrange": lambda t: (t.flip(0, 2), t.roll(1, 2), t.tril(), t.triu(1), t.unfold(2, 2, 1)),
    "diagonal": lambda t, v: (t.diagonal(1, 1, 2), t.diagonal(-1, 2, 0), v.diag_embed()),
    "pad": lambda t: (
        [F.pad(t, (1, -1, 0, 2), value=3)]
        + [F.pad(t, (2, 1), mode) for mode in ("reflect", "replicate", "circular")]
    ),
    "index": lambda t, i, j: (t[:, i], t[i % 2, :, i], t[:, j, j], t.index_select(2, i)),
    "gather": lambda x, j: (x.gather(0, j), x.gather(1, j[:2, :3]), F.one_hot(j, 3)),
    "embedding": lambda w, j: (F.embedding(j, w), F.embedding(j, w, padding_idx=1)),
    "scatter": lambda x, j, y: (
        x.scatter(0, j[:1], y[:1]),
        x.scatter(1, j, 2),
        x.scatter_add(0, j, y),
    ),
    "index add": lambda x, i, y: (x.index_add(0, i, y), x.index_add(1, i, y[:, :3])),
    "write slices": lambda x, v: (written(x, 1, v), written(x, np.s_[:, 1::2], v[:2])),
    "write indices": lambda x, v, i, mask: (written(x, i[:2], v), written(x, mask, 0.0)),
    "histogram": lambda x: x.detach().histc(4, -1, 1),
    "masked scatter": lambda x, mask, w: x.masked_scatter(mask, w),
    "fill": lambda x: (
        torch.zeros_like(x),
        x.new_ones(2),
        torch.full_like(x, 3),
        x.new_full([1], 2),
    ),
    "constants": lambda x: (x + torch.arange(4) + torch.eye(3, 4), torch.linspace(0, 1, 5)),
    "linear": lambda t, w, b, v: (F.linear(t, w, b), F.linear(t, w), F.linear(v, w, b)),
    "matmul": lambda t, w, v, u: (t @ w.T, t @ v, v @ u, t.bmm(t.mT), v.outer(u), v @ w.T),
    "addmm": lambda b, x, w: (torch.addmm(b, x, w.T), torch.addmm(b, x, w.T, beta=2, alpha=3)),
    "flattened rows": lambda b, t, w: torch.addmm(b, t.view(-1, 4), w.T).view(2, 3, 5),
    "einsum": lambda t, w: torch.einsum("bik,jk->bji", t, w),
    "softmax": lambda t: (t.softmax(1), t.log_softmax(-1), t.softmax(0, torch.float64)),
    "layer norm": lambda t, v, u: (F.layer_norm(t, [4], v, u), F.layer_norm(t, [3, 4])),
    "rms norm": lambda t, v: (F.rms_norm(t, [4], v), F.rms_norm(t, [3, 4], eps=0.1)),
    "spelled rms": lambda t, v: v * (t * torch.rsqrt(t.pow(2).mean(-1, True) + 0.1)),
    "group norm": lambda image, v, u: (F.group_norm(image, 2, v, u), F.instance_norm(image)),
    "batch norm": lambda image, v, u: (
        F.batch_norm(image, None, None, v, u, True),
        F.batch_norm(image, u.detach(), v.detach().exp(), v, u),
    ),
    "conv1d": lambda signal, k1: (
        F.conv1d(signal, k1, None, 2, 1, 2, 2),
        F.conv1d(signal[0, :2], k1),
    ),
    "conv2d": lambda image, k2, v: F.conv2d(image, k2, v, (2, 1), (1, 0), (1, 2), 2),
    "conv same": lambda image, k2: F.conv2d(image, k2, padding="same", dilation=(1, 2), groups=2),
    "conv3d": lambda volume, k3, v: F.conv3d(volume, k3, v, (2, 1, 1), 1, (2, 1, 1), 2),
    "conv transposed": lambda image, k2, v: F.conv_transpose2d(image, k2, v, 2, 1, (1, 0), 2),
    "max pool": lambda image, signal: (F.max_pool2d(image, 2), F.max_pool1d(signal, 3, 2, 1)),
    "max pool, ceil": lambda image: F.max_pool2d(image, 3, 2, 1, 1, True, True),
    "average pool": lambda image, signal: (
        [F.avg_pool1d(signal, 2)]
        + [
            F.avg_pool2d(image, 3, 2, 1, ceil, count)
            for ceil in (False, True)
            for count in (False, True)
        ]
        + [F.avg_pool2d(image, 2, divisor_override=3)]
    ),
    "3d pools": lambda volume: (
        F.max_pool3d(volume, (2, 3, 2), 2, 1, ceil_mode=True),
        F.avg_pool3d(volume, 3, (1, 2, 2), 1, count_include_pad=False),
    ),
    "adaptive pool": lambda image: [F.adaptive_avg_pool2d(image, size) for size in (1, (3, 4))],
    "adaptive max": lambda image: F.adaptive_max_pool2d(image, (1, 3), True),
    "bilinear": lambda x, y, t: F.bilinear(x[:, :3], y, t, t[:, 0, 0]),
    "distances": lambda x, w: (torch.cdist(x, w), torch.cdist(x, w, 1)),
    "embedding bags": lambda w, j, i, x: [
        F.embedding_bag(j, w, mode="mean", padding_idx=1),
        F.embedding_bag(j, w, mode="sum", per_sample_weights=x),
        F.embedding_bag(j.flatten(), w, i.sort()[0], mode="max"),
    ],
    "upsample": lambda image: [
        F.interpolate(image, (9, 4), mode=mode) for mode in ("nearest", "bilinear")
    ],
    "patches": lambda image: (F.pixel_shuffle(image, 2), F.unfold(image, 2, stride=2)),
    "attention": lambda q, k: (attend(q, k, k), attend(q, k, k, is_causal=True, scale=2)),
    "grouped attention": lambda q, kv: attend(q, kv, kv, enable_gqa=True),
    "attention, more keys": lambda q, long: attend(q, long, long, is_causal=True),
    "attention, blind row": lambda q, kv, mask: attend(q, kv, kv, mask[:, :3], enable_gqa=True),
    "attention, added mask": lambda q, k, x, mask: attend(
        q, k, k, x.masked_fill(~mask, -torch.inf)[:, :3]
    ),
    "attention, constant masks": lambda q, k: [
        attend(q, k, k, torch.ones(3, 3).tril(d).bool()) for d in (0, 1, 2)
    ],
    "cross entropy": lambda x, i, v, t, j: (
        F.cross_entropy(x, i, ignore_index=0, label_smoothing=0.1),
        F.cross_entropy(x, i, v.detach().exp(), reduction="sum"),
        F.cross_entropy(t, j[:2], reduction="none"),
    ),
    "losses": lambda x, y, i: (
        F.nll_loss(x, i),
        F.mse_loss(x, y),
        F.smooth_l1_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.cosine_similarity(x, y),
    ),
}
CASES |= {
    f"scatter {how}, own {own}": reduce_into(how, own)
    for how, own in [("sum", False), ("mean", True), ("amax", True), ("amin", False)]
}


class AllCases(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.operands = torch.nn.ParameterDict()
        for case, function in CASES.items():
            for name in FLOATS.keys() & inspect.signature(function).parameters:
                self.operands[f"{case}:{name}"] = torch.empty(FLOATS[name])
        for key in sorted(self.operands):
            torch.nn.init.normal_(self.operands[key])

    def forward(self, others):
        results = {}
        for case, function in CASES.items():
            names = inspect.signature(function).parameters
            result = function(*(others.get(n, self.operands.get(f"{case}:{n}")) for n in names))
            results[case] = list(result) if isinstance(result, tuple | list) else [result]
        return results


@pytest.fixture(scope="module")
def outcomes():
    """For PyTorch and for us: the results by case, and the gradients by parameter."""
    module = AllCases()
    net, expected = ms.from_torch(module, OTHERS), module(OTHERS)
    weights = {
        (case, i): torch.rand(y.shape)
        for case, ys in expected.items()
        for i, y in enumerate(ys)
        if y.requires_grad
    }
    sum((expected[case][i] * weight).sum() for (case, i), weight in weights.items()).backward()

    def total():
        results = net(OTHERS)
        return sum((results[case][i] * w.numpy()).sum() for (case, i), w in weights.items())

    parameters = net.trainable_params()
    gradients = ms.grad(total, None, parameters)()
    ours = {p.name: g.asnumpy() for p, g in zip(parameters, gradients, strict=True)}
    return (expected, dict(module.named_parameters())), (net(OTHERS), ours)


@pytest.mark.parametrize("case", CASES)
def test_values_types_and_gradients_are_pytorchs(outcomes, case):
    (expected, parameters), (results, gradients) = outcomes
    for ours, theirs in zip(results[case], expected[case], strict=True):
        assert (f"torch.{ours.dtype}", ours.shape) == (str(theirs.dtype), theirs.shape)
        tolerance = 1e-2 if theirs.dtype.itemsize == 2 else 1e-5
        np.testing.assert_allclose(
            ours.asnumpy().astype(float), theirs.detach().double(), rtol=tolerance, atol=1e-5
        )
    for name, parameter in parameters.items():
        if name.startswith(f"operands.{case}:"):
            gradient = 0 if parameter.grad is None else parameter.grad
            np.testing.assert_allclose(gradients[name], gradient, 1e-4, 1e-4, err_msg=name)
