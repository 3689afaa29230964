"""Any `parallel` section, on any small transformer, trains as one device does."""

import os

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from shardsim import nn
from tests.models.training import gradients, trained

EXAMPLES = int(os.environ.get("SHARDSIM_EXAMPLES", "15"))


@st.composite
def jobs(draw):
    left, keys = 16, {}
    for key in draw(st.permutations(["dp", "tp", "pp", "cp"])):
        keys[key] = draw(st.sampled_from([n for n in (1, 2, 2, 3, 3, 4, 5, 7) if n <= left]))
        left //= keys[key]
    keys |= {
        "micro_batch": draw(st.sampled_from([None, 1, 1, 2])),
        "schedule": draw(st.sampled_from(["gpipe", "1f1b", "interleaved-1f1b", "zero-bubble"])),
        "zero_stage": draw(st.integers(0, 3)),
        "sequence_parallel": draw(st.booleans()),
        "recompute": draw(st.sampled_from(["none", "selective", "full"])),
    }
    chunks = keys["pp"] * (2 if keys["schedule"] == "interleaved-1f1b" and keys["pp"] > 1 else 1)
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    model = {
        "layers": chunks + draw(st.integers(0, 1)),
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "hidden": kv_heads * group * draw(st.sampled_from([4, 5, 6])),
        "ffn": draw(st.integers(5, 13)),
        "vocab": draw(st.integers(5, 19)),
        "seq": draw(st.integers(3, 9)),
        "gated_ffn": draw(st.booleans()),
        "tied_embeddings": draw(st.booleans()),
        "flash_attention": draw(st.booleans()),
        "dropout": draw(st.sampled_from([0, 0, 0.2])),
        "experts": draw(st.sampled_from([None, None, 3, 4])),
    }
    if model["experts"]:
        keys["ep"] = draw(st.sampled_from([1, keys["dp"]]))
    return model, draw(st.integers(1, 7)), keys


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-4 * max(np.abs(b).max(), 0.05))


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # the jobs are small already, and each try takes a while
    suppress_health_check=list(HealthCheck),
)
@given(jobs())
def test_any_parallel_section_trains_like_one_device(job):
    model, rows, keys = job
    how = {"devices": keys["dp"] * keys["tp"] * keys["pp"] * keys["cp"], "parallel": keys}
    assert_close(gradients(model, rows, **how), gradients(model, rows, devices=1))

    losses, weights, plan = trained(model, rows, nn.SGD, 0.02, **how)
    expected_losses, expected_weights, _ = trained(model, rows, nn.SGD, 0.02, devices=1)
    assert_close([losses, *weights], [expected_losses, *expected_weights])

    ours, theirs = (trained(model, rows, nn.Adam, 1e-3, **h)[0] for h in (how, {"devices": 1}))
    assert_close([ours], [theirs])
    if how["devices"] > 1:
        assert_took_effect(plan, model, rows, keys)


def assert_took_effect(plan, model, rows, keys):
    described, program = plan.to_dict(), plan._planned.program
    dp, tp, pp, cp = (keys[key] for key in ("dp", "tp", "pp", "cp"))
    strategies = {op["name"]: op["strategy"] for op in described["ops"]}
    assert strategies["layers.0.attention.query.matmul"] == [[dp, cp, 1], [tp, 1]]
    norm = next(own for name, own in strategies.items() if name.startswith("layers.0.ffn_norm."))
    assert norm[0] == [dp, cp * (tp if keys["sequence_parallel"] else 1), 1]
    if model["experts"]:
        assert strategies["layers.0.ffn.widen"][1] == [keys["ep"], 1, tp]

    kinds = {(c["kind"], c["phase"]) for c in described["collectives"]}
    assert len(described["estimate"]["stage_peak_bytes"]) == pp
    assert (("Send", "forward") in kinds) == (("Send", "backward") in kinds) == (pp > 1)
    micro_batches = -(-rows // (dp * (keys["micro_batch"] or rows)))
    assert program.micro_batches == micro_batches
    works = {section.work for section in program.runs}
    assert ("weights" in works) == (keys["schedule"] == "zero-bubble" and micro_batches > 1)

    scattered = {c["phase"] for c in described["collectives"] if "scattered" in c["reason"]}
    is_zero = keys["zero_stage"] and dp * cp > 1
    expected = {"forward", "backward"} if keys["zero_stage"] == 3 else {"forward"}
    assert scattered == (expected if is_zero else set())
    repeated = {name for _, name, one in program.walk() if is_forward_op_in_backward(one)}
    assert any("core" in name for name in repeated) == (keys["recompute"] != "none")
    assert any("attention_norm" in name for name in repeated) == (keys["recompute"] == "full")


def is_forward_op_in_backward(instruction):
    kinds = ("CausalSoftmax", "FlashAttention", "LayerNorm", "RmsNorm")
    op = getattr(instruction, "op", None)
    return op is not None and op.name in kinds and instruction.label.phase == "backward"
