"""One SGD step under an exported plan, in the real framework. It imports nothing of shardsim.

    python framework_steps.py dtensor RANK FOLDER...
    python framework_steps.py jax FOLDER...

A folder holds planned.py and before.npz, and gets after.npz and collectives.json.
"""

import json
import re
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


def _kind(name):
    return name.title().replace("-", "")


def cases(folders):
    for folder in map(Path, folders):
        weights = dict(np.load(folder / "before.npz"))
        batch = weights.pop("x"), weights.pop("labels")
        yield folder, SimpleNamespace(**runpy.run_path(str(folder / "planned.py"))), weights, batch


def save(folder, loss, weights, collectives):
    np.savez(folder / "after.npz", loss=loss, **weights)
    (folder / "collectives.json").write_text(json.dumps(collectives))


def torch_model(folder, weights):
    import torch
    import transformers

    if (folder / "model").exists():
        config = transformers.AutoConfig.from_pretrained(folder / "model", use_cache=False)
        kind = getattr(transformers, config.architectures[0])
        return kind.from_pretrained(folder / "model", config=config).train()

    class Block(torch.nn.Module):
        def __init__(self, ffn, hidden):
            super().__init__()
            self.up, self.down = torch.nn.Linear(hidden, ffn), torch.nn.Linear(ffn, hidden)
            self.relu = torch.nn.ReLU()

        def forward(self, x):
            return x + self.down(self.relu(self.up(x)))

    model = torch.nn.Sequential()
    model.embed = torch.nn.Linear(*weights["embed.weight"].shape[::-1])
    model.blocks = torch.nn.Sequential(*(Block(*weights["blocks.0.up.weight"].shape) for _ in "12"))
    model.head = torch.nn.Linear(*weights["head.weight"].shape[::-1])
    model.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    return model


def on_dtensor(rank, *folders):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        """PyTorch's CommDebugMode loses its way in the modules of Transformers."""

        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if DTensor in types:
                return NotImplemented
            counts.update(map(_kind, re.findall(COLLECTIVES, str(op).replace("_", "-"))))
            return op(*arguments, **keywords or {})

    store = Path(folders[0]) / "store"
    dist.init_process_group("gloo", f"file://{store}", world_size=4, rank=int(rank))
    for folder, plan, weights, batch in cases(folders):
        mesh, counts = plan.make_mesh("cpu"), Counter()
        model = plan.parallelize(torch_model(folder, weights), mesh)
        x, labels = plan.place_inputs(mesh, torch.tensor(batch[0]), torch.tensor(batch[1]).long())
        # DTensor has no rule for the fused attention of CPUs.
        with plan.implicit_replication(), sdpa_kernel(SDPBackend.MATH), Counting():
            logits = getattr(out := model(x), "logits", out)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
            loss.backward()
            torch.optim.SGD(model.parameters(), 1.0).step()
            loss = loss.full_tensor().item()
        after = {name: p.full_tensor().detach() for name, p in model.named_parameters()}
        if rank == "0":
            save(folder, loss, after, counts)
    dist.destroy_process_group()


def on_jax(*folders):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    for folder, plan, weights, batch in cases(folders):
        mesh = plan.make_mesh()
        weights, batch = plan.place_parameters(mesh, weights), plan.place_inputs(mesh, *batch)
        placed = jax.tree.map(lambda weight: weight.sharding, weights)
        step = jax.jit(jax_step(plan, mesh), out_shardings=(None, placed))
        program = step.lower(weights, *batch).compile().as_text()
        # XLA joins neighbouring collectives, so the tensors that they give are counted.
        counts = Counter()
        for results, name in re.findall(rf"= (.*?) ({COLLECTIVES})\(", program):
            counts[_kind(name)] += 1 if name == "all-to-all" else results.count("[")
        save(folder, *step(weights, *batch), counts)


def jax_step(plan, mesh):
    import jax
    import jax.numpy as jnp

    def run(name, function, *operands):
        return plan.run_op(mesh, name, function, *operands)

    def cross_entropy(logits, labels):
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)

    def loss_of(weights, x, labels):
        def dense(name, x):
            y = run(f"{name}.matmul", lambda x, w: x @ w.T, x, weights[f"{name}.weight"])
            return run(f"{name}.bias_add", jnp.add, y, weights[f"{name}.bias"])

        x = dense("embed", x)
        for block in "blocks.0", "blocks.1":
            inner = run(f"{block}.relu.relu", jax.nn.relu, dense(f"{block}.up", x))
            x = run(f"{block}.add", jnp.add, x, dense(f"{block}.down", inner))
        return run("cross_entropy", cross_entropy, dense("head", x), labels).mean()

    def step(weights, *batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        return loss, jax.tree.map(jnp.subtract, weights, gradients)

    return step


if __name__ == "__main__":
    {"dtensor": on_dtensor, "jax": on_jax}[sys.argv[1]](*sys.argv[2:])
