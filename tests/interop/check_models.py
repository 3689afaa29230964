"""`make models`: real models from the hub, with their weights, against PyTorch."""

import json
import os
import subprocess
import sys
from time import perf_counter, process_time

import numpy as np
import pytest

import shardsim as ms
from shardsim import nn
from shardsim.interop.huggingface import Pretrained
from tests.interop.architectures import Loss, torch

MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
]
LLAMA_3_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "vocab_size": 128256,
}


def example(model, rows):
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        return torch.randn(rows, 3, 224, 224)
    return torch.randint(model.config.vocab_size, (rows, 32))


def test_llama_3_70b_plans_from_its_configuration(tmp_path):
    """It comes first, since a child's peak memory starts at its parent's."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))
    (job := tmp_path / "job.yaml").write_text(
        "model: {hf: ., seq: 8192}\ntrain: {global_batch: 256, precision: bf16}\n"
        "parallel: {devices: 256, mode: auto}\ncluster: h100-sxm"
    )
    began = perf_counter()
    command = [sys.executable, "-m", "shardsim", "plan", job, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        plan = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    print(
        f"\n{perf_counter() - began:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), "
        f"{usage.ru_maxrss / 2**20:.2f} GiB: {plan['parallel']}, {plan['estimate']}"
    )
    assert plan["estimate"]["fits"]


@pytest.mark.parametrize("name", MODELS)
def test_six_devices_that_cannot_hold_the_weights_give_pytorchs_output(name):
    model = Pretrained(name).with_weights()
    x, weights = example(model, rows=2), sum(p.nbytes for p in model.parameters())
    began = process_time()
    net = ms.from_torch(model, x)
    imported = process_time()
    with ms.plan(net, x.numpy(), devices=6, mode="auto", memory_limit=int(0.6 * weights)) as plan:
        planned, estimate = process_time(), plan.to_dict()["estimate"]
        logits = plan.run(x.numpy(), backend="local").logits.asnumpy()
    expected = model(x).logits.detach().numpy()
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(
        f"\n{name}: import {imported - began:.1f} s, plan {planned - imported:.1f} s of CPU, "
        f"peak {estimate['peak_bytes'] / weights:.0%} of the weights, error {error:.0e}"
    )
    assert estimate["fits"]
    assert error < 1e-3


def test_three_steps_on_ray_give_pytorchs_losses():
    model = Pretrained(MODELS[0]).with_weights()
    ids = example(model, rows=4)
    net = ms.from_torch(model, input_ids=ids, labels=ids)
    step = nn.TrainOneStepCell(Loss(net), nn.AdamW(net.trainable_params(), 1e-4, weight_decay=0.01))
    with ms.plan(step, ids.numpy(), devices=4, mode="auto") as plan:
        ours = [float(plan.run(ids.numpy(), backend="ray")) for _ in range(3)]
    optimizer, theirs = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        theirs.append(loss.item())
    print(f"\nlosses {ours}\nPyTorch {theirs}")
    assert ours == pytest.approx(theirs, rel=1e-4)
