"""`make frameworks`: exported plans take our step on real DTensor and real JAX.

It prints the collectives that each framework issued beside the plan's.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.interop.architectures import tiny
from tests.interop.exports import exported

MLP = {"name": "mlp", "layers": 2, "hidden": 256, "ffn": 2048, "classes": 16}
CASES = {
    "dtensor, mlp, data parallel": (MLP, {"devices": 4}),
    "dtensor, mlp, dp 2 x tp 2": (MLP, {"devices": 4, "strategy": "cuts.yaml"}),
    "dtensor, mlp, auto": (MLP, {"devices": 4, "mode": "auto"}),
    "dtensor, llama, auto with tp 2": ("LlamaForCausalLM", {"devices": 4, "mode": "auto", "tp": 2}),
    "dtensor, gpt2, auto with tp 2": ("GPT2LMHeadModel", {"devices": 4, "mode": "auto", "tp": 2}),
    "dtensor, vit, auto": ("ViTForImageClassification", {"devices": 4, "mode": "auto"}),
    "jax, mlp, data parallel": (MLP, {"devices": 8}),
    "jax, mlp, dp 4 x tp 2": (MLP, {"devices": 8, "strategy": "cuts.yaml"}),
    "jax, mlp, auto": (MLP, {"devices": 8, "mode": "auto"}),
    "jax, mlp, ZeRO 3": (MLP, {"devices": 8, "zero_stage": 3}),
}
CUTS = """
mesh: {dp: -1, tp: 2}
ops:
  up.matmul: [[dp, 1], [tp, 1]]
  up.bias_add: [[dp, tp], [tp]]
  relu: [[dp, tp]]
  down.matmul: [[dp, tp], [1, tp]]
  "*matmul": [[dp, 1], [1, 1]]
  "*bias_add": [[dp, 1], [1]]
  "blocks.?.add": [[dp, 1], [dp, 1]]
  cross_entropy: [[dp, 1], [dp]]
  reducemean: [[dp]]
"""


def our_step(folder, target, model, parallel):
    (folder / "cuts.yaml").write_text(CUTS)
    if isinstance(model, str):
        module = tiny(model)
        module.config.update({key: 0.0 for key in module.config.to_dict() if "drop" in key})
        module.save_pretrained(folder / "model")
        model = {"hf": "model"}
    workload, (plan, *_) = exported(folder, target, model, parallel)
    workload.load_weights()
    x, labels = workload.batch(0)
    weights = workload.net.trainable_params()
    np.savez(folder / "before.npz", x=x, labels=labels, **{p.name: p.asnumpy() for p in weights})
    with plan:
        loss = plan.run(x, labels, backend="local").asnumpy()
    counts = Counter(entry["kind"] for entry in plan.to_dict()["collectives"])
    return {"loss": loss} | {p.name: p.asnumpy() for p in weights}, counts


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp("case") for case in CASES}
    ours = {case: our_step(folders[case], case.split(",")[0], *CASES[case]) for case in CASES}
    script = [sys.executable, "-Wignore", str(Path(__file__).with_name("framework_steps.py"))]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [*script, *given, *(f for c, f in folders.items() if given[0] in c)], env=env
        )
        for given in [["jax"], *(["dtensor", str(rank)] for rank in range(4))]
    ]
    try:
        for process in processes:
            process.wait(timeout=300)
    finally:
        for process in processes:
            process.kill()
    return {case: (folders[case], *ours[case]) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_the_framework_takes_our_step(steps, case):
    folder, expected, planned = steps[case]
    found = np.load(folder / "after.npz")
    assert set(found) == set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)
    issued = json.loads((folder / "collectives.json").read_text())
    print(f"\n{case}\n  plan   {sorted(planned.items())}\n  issued {sorted(issued.items())}")
    if "data parallel" in case:  # PyTorch's mean loss also adds up the rows that it counted
        assert Counter(issued) == planned + Counter(AllReduce=int("dtensor" in case))
