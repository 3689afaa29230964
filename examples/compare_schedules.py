"""The same transformer under four pipeline schedules: its step time and first stage's memory."""

import numpy as np

import shardsim as ms
from shardsim.models import Transformer

net = Transformer(layers=32, hidden=4096, heads=32, vocab=32_000, seq=2048, flash_attention=True)
cross_entropy = ms.ops.CrossEntropy()
loss = ms.nn.WithLossCell(net, lambda logits, labels: cross_entropy(logits, labels).mean())
step = ms.nn.TrainOneStepCell(loss, ms.nn.Adam(net.trainable_params()))
tokens = np.zeros((16, 2048), np.int32)

for schedule in ("gpipe", "1f1b", "interleaved-1f1b", "zero-bubble"):
    keys = {"pp": 8, "micro_batch": 1, "schedule": schedule}
    plan = ms.plan(
        step, tokens, tokens, devices=8, cluster="a100-80gb", precision="bf16", parallel=keys
    )
    estimate = plan.to_dict()["estimate"]
    seconds, gibibytes = estimate["step_seconds"], estimate["stage_peak_bytes"][0] / 2**30
    print(f"{schedule:18}{seconds:5.2f} s {gibibytes:5.1f} GiB")
