"""The traffic and memory that the papers derive, and the values that PyTorch gives."""

from collections import Counter

import numpy as np
import pytest

import shardsim as ms
from shardsim import nn
from tests.models.training import batch, built, gradients, planned, trained

GPT = {"layers": 4, "hidden": 16, "heads": 4, "ffn": 32, "vocab": 24, "seq": 8}
LLAMA = GPT | {"kv_heads": 2, "gated_ffn": True, "tied_embeddings": False}
ROWS = 8
ACTIVATION = ROWS * GPT["seq"] * GPT["hidden"] * 4  # bytes


def in_layer(plan, layer=1):
    """The layer's collectives, but for those of the norms' and biases' small gradients."""
    entries = plan.to_dict()["collectives"]
    own = [c for c in entries if c["op"].startswith(f"layers.{layer}.")]
    return Counter((c["kind"], c["phase"], c["bytes"]) for c in own if c["bytes"] >= ACTIVATION / 4)


def total(plan, *kinds):
    return sum(c["bytes"] for c in plan.to_dict()["collectives"] if c["kind"] in kinds)


@pytest.mark.parametrize("model", [GPT, LLAMA, LLAMA | {"flash_attention": True}])
def test_tensor_parallelism_takes_two_all_reduces_per_layer_each_way(model):
    plan = planned(model, ROWS, devices=2, parallel={"tp": 2})
    assert in_layer(plan) == {
        ("AllReduce", phase, 2 * ACTIVATION): 2 for phase in ("forward", "backward")
    }


def test_six_heads_on_four_devices_need_nothing_more():
    plan = planned(GPT | {"hidden": 24, "heads": 6}, ROWS, devices=4, parallel={"tp": 4})
    assert {kind for kind, _, _ in in_layer(plan)} == {"AllReduce"}


@pytest.mark.parametrize("model", [GPT, LLAMA])
def test_sequence_parallelism_gathers_and_scatters_the_same_bytes(model):
    plan = planned(model, ROWS, devices=2, parallel={"tp": 2, "sequence_parallel": True})
    assert in_layer(plan) == {
        (kind, phase, ACTIVATION): 2
        for kind in ("AllGather", "ReduceScatter")
        for phase in ("forward", "backward")
    }


def test_context_parallelism_gathers_keys_and_values_and_scatters_their_gradients():
    plan = planned(GPT | {"flash_attention": True}, ROWS, devices=2, parallel={"cp": 2})
    moves = {key: count for key, count in in_layer(plan).items() if key[0] != "AllReduce"}
    assert moves == {
        ("AllGather", "forward", ACTIVATION): 2,
        ("ReduceScatter", "backward", ACTIVATION): 2,
    }


def test_tokens_reach_their_experts_by_all_to_all():
    plan = planned(LLAMA | {"experts": 4}, ROWS, devices=4, parallel={"dp": 4, "ep": 4})
    moves = [
        (c["kind"], c["phase"]) for c in plan.to_dict()["collectives"] if "layers.1.ffn." in c["op"]
    ]
    assert Counter(moves) == {
        ("AllToAll", "forward"): 2,
        ("AllToAll", "backward"): 2,
        ("AllReduce", "backward"): 1,  # the router's gradient; each expert has one owner
    }


def test_zero_3_moves_half_as_much_again_as_data_parallelism():
    plain, *stages = (
        planned(LLAMA, ROWS, devices=4, parallel={"dp": 4, "zero_stage": stage})
        for stage in range(4)
    )
    kinds = ("AllReduce", "AllGather", "ReduceScatter")
    assert total(stages[0], *kinds) == total(stages[1], *kinds) == total(plain, *kinds)
    # The embedding's gradient does not need the embedding, so that one is not gathered again.
    embedding = 3 * LLAMA["vocab"] * LLAMA["hidden"] * 4
    assert total(stages[2], *kinds) + embedding == pytest.approx(1.5 * total(plain, *kinds), abs=24)


def held_by_rank_0(plan, measure):
    """The most that `measure` gives for the steps and slots that rank 0 holds at one moment."""
    session = plan.start("local")
    executor, made_by, peak = session.workers.executor, {}, [0]

    def observe(step, slots):
        made_by.update(dict.fromkeys(step.outputs, step))
        live = [(made_by.get(slot), shards[0]) for slot, shards in slots.items() if 0 in shards]
        peak[0] = max(peak[0], measure(live))

    executor.observer = observe
    plan.run(*batch(built(**GPT), ROWS))
    return peak[0]


@pytest.mark.parametrize(("schedule", "expected"), [("1f1b", 4), ("zero-bubble", 4), ("gpipe", 8)])
def test_1f1b_holds_as_many_micro_batches_as_there_are_stages(schedule, expected):
    def micro_batches(live):
        return len(
            {
                s.micro_batch
                for s, _ in live
                if s
                and s.name.endswith("attention_norm.layer_norm")
                and s.instruction.label.phase == "forward"
            }
        )

    plan = planned(GPT, ROWS, devices=4, parallel={"pp": 4, "micro_batch": 1, "schedule": schedule})
    assert held_by_rank_0(plan, micro_batches) == expected


def test_zero_3_holds_a_share_of_the_state_and_one_layer():
    def state(live):
        return sum(array.nbytes for step, array in live if step is None and array.dtype.kind == "f")

    def gathered(live):
        return sum(
            a.nbytes for s, a in live if s and "scattered" in getattr(s.instruction, "reason", "")
        )

    plain, cut = (
        planned(GPT, ROWS, devices=4, parallel={"dp": 4, "zero_stage": n}) for n in (0, 3)
    )
    whole = held_by_rank_0(plain, state)
    assert held_by_rank_0(cut, state) == pytest.approx(whole / 4, rel=0.01)
    assert 0 < held_by_rank_0(cut, gathered) < whole / 3 / GPT["layers"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("bf16", 0.03)])
def test_mixed_precision_moves_narrow_tensors_and_keeps_float32_masters(precision, tolerance):
    how = {"devices": 4, "parallel": {"dp": 2, "tp": 2, "micro_batch": 2, "zero_stage": 1}}
    # A step far below the narrow type's resolution still changes the master weights.
    losses, weights, plan = trained(GPT, ROWS, nn.SGD, 1e-4, precision=precision, **how)
    expected, wide, _ = trained(GPT, ROWS, nn.SGD, 1e-4, devices=1)
    np.testing.assert_allclose(losses, expected, rtol=tolerance)
    start = [parameter.asnumpy() for parameter in built(**GPT).trainable_params()]
    ours, theirs = (
        np.concatenate([(a - b).ravel() for a, b in zip(w, start, strict=True)])
        for w in (weights, wide)
    )
    assert 0 < np.linalg.norm(ours - theirs) < 3 * tolerance * np.linalg.norm(theirs)
    assert in_layer(plan)["AllReduce", "forward", ACTIVATION] == 2


def test_a_pipeline_trains_on_ray():
    how = {
        "devices": 4,
        "parallel": {"tp": 2, "pp": 2, "micro_batch": 2, "schedule": "zero-bubble"},
    }
    on_ray, local = (
        trained(GPT, ROWS, nn.Adam, 1e-3, backend=b, **how)[0] for b in ("ray", "local")
    )
    assert on_ray == pytest.approx(local, rel=1e-6)


def test_experts_equal_a_loop_over_tokens():
    net = built(**LLAMA | {"experts": 3, "capacity_factor": 0.8}).net.layers[0].ffn
    x = np.random.default_rng(0).normal(size=(2, 8, 16)).astype(np.float32)
    router, gate, up, down = (w.asnumpy() for w in (net.router.weight, net.gate, net.up, net.down))
    expected, skipped = np.zeros_like(x), 0
    for row in range(2):
        free = [5] * 3  # ceil(0.8 * 8 tokens * 2 choices / 3 experts)
        for position, token in enumerate(x[row]):
            affinity = np.exp(router @ token)
            chosen = np.argsort(-affinity)[:2]
            for e in chosen:
                free[e] -= 1
                skipped += free[e] < 0
                hidden = (token @ gate[e]) / (1 + np.exp(-token @ gate[e])) * (token @ up[e])
                share = (free[e] >= 0) * affinity[e] / affinity[chosen].sum()
                expected[row, position] += share * (hidden @ down[e])
    assert skipped
    np.testing.assert_allclose(net(ms.Tensor(x)).asnumpy(), expected, atol=1e-5)


@pytest.mark.parametrize("flash_attention", [False, True])
@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_loss_and_gradients_equal_plain_pytorch(model, flash_attention):
    torch = pytest.importorskip("torch")
    net = built(**model)
    weights = {
        p.name: torch.tensor(p.asnumpy(), requires_grad=True) for p in net.trainable_params()
    }
    loss = torch_loss(torch, model, weights, *map(torch.tensor, batch(net, ROWS)))
    expected = [loss, *torch.autograd.grad(loss, list(weights.values()))]
    how = {"devices": 6, "parallel": {"tp": 3, "cp": 2, "sequence_parallel": True}}
    ours = gradients(model | {"flash_attention": flash_attention}, ROWS, **how)
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_allclose(a, b.detach().numpy(), rtol=2e-4, atol=2e-6)


def torch_loss(torch, model, w, tokens, labels):
    functional, is_llama = torch.nn.functional, model.get("gated_ffn", False)
    width = model["hidden"] // model["heads"]

    def norm(x, name):
        if is_llama:
            return functional.rms_norm(x, x.shape[-1:], w[f"{name}.gamma"], 1e-5)
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.gamma"], w[f"{name}.beta"], 1e-5)

    def linear(x, name):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def rotated(x):
        angles = torch.outer(torch.arange(x.shape[2]), 1e4 ** -(torch.arange(0, width, 2) / width))
        angles, (first, second) = angles.repeat(1, 2), x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    x = w["embedding"][tokens] + (0 if is_llama else w["positions"])
    for layer in (f"layers.{i}" for i in range(model["layers"])):
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (
            linear(h, f"{layer}.attention.{name}").unflatten(-1, (-1, width)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        q, k = (rotated(q), rotated(k)) if is_llama else (q, k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.attention.out")
        h = norm(x, f"{layer}.ffn_norm")
        up = linear(h, f"{layer}.ffn.up")
        if is_llama:
            up = up * functional.silu(linear(h, f"{layer}.ffn.gate"))
        x = x + linear(
            up if is_llama else functional.gelu(up, approximate="tanh"), f"{layer}.ffn.down"
        )
    logits = norm(x, "norm") @ w.get("output", w["embedding"]).T
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
