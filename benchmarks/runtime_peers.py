"""The benchmark's MLP in NumPy, JAX and PyTorch DTensor. Prints each size's losses and seconds.

python benchmarks/runtime_peers.py numpy|jax|dtensor
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numpy as np

BLOCKS, DP, TP, RATE = 4, 2, 4, 0.01
WARM_STEPS = 2


class Size(NamedTuple):
    batch: int
    hidden: int
    ffn: int

    def __str__(self) -> str:
        return f"batch {self.batch}, hidden {self.hidden}, ffn {self.ffn}"


SMALL, LARGE = Size(64, 128, 512), Size(512, 1024, 4096)


def start_values(size: Size, blocks: int = BLOCKS) -> tuple[Any, list[Any]]:
    """The batch, and each block's two weights in turn."""
    rng, (batch, hidden, ffn) = np.random.default_rng(0), size
    shapes = [(hidden, ffn), (ffn, hidden)] * blocks
    weights = [rng.standard_normal(shape, np.float32) * (1.4 / shape[0]) ** 0.5 for shape in shapes]
    return rng.standard_normal((batch, hidden), np.float32), weights


def timed(step: Callable[[], Any], seconds: float = 3) -> tuple[list[float], float]:
    """The first losses, and the median step. It takes at least five steps after the warm-up."""
    losses, times = [], []
    while len(times) < WARM_STEPS + 5 or sum(times[WARM_STEPS:]) < seconds:
        start = time.perf_counter()
        losses.append(float(step()))
        times.append(time.perf_counter() - start)
    return losses[: WARM_STEPS + 5], median(times[WARM_STEPS:])


def with_numpy(size: Size) -> Any:
    x, weights = start_values(size)

    def step() -> float:
        inputs = [x]
        for i, w in enumerate(weights):
            y = inputs[-1] @ w
            inputs.append(y if i % 2 else np.maximum(y, 0))
        y = inputs.pop()
        grad = y * np.float32(2 / y.size)
        for i in reversed(range(len(weights))):
            change = inputs[i].T @ grad
            if i:
                grad = grad @ weights[i].T
            if i % 2:
                grad *= inputs[i] > 0
            weights[i] -= RATE * change
        return np.mean(y * y)

    return timed(step)


def forward(x: Any, weights: list[Any], relu: Any, settle: Any = lambda y: y) -> Any:
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = settle(relu(x @ up) @ down)
    return (x * x).mean()


def with_jax(size: Size) -> Any:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={DP * TP}"
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()).reshape(DP, TP), ("dp", "tp"))
    rows, *cuts = (
        NamedSharding(mesh, PartitionSpec(*axes))
        for axes in [("dp", None), *[(None, "tp"), ("tp", None)] * BLOCKS]
    )
    x, weights = start_values(size)
    weights = jax.device_put(weights, cuts)

    def update(weights: list[Any], x: Any) -> Any:
        loss, grads = jax.value_and_grad(forward, 1)(x, weights, jax.nn.relu)
        return loss, [w - RATE * grad for w, grad in zip(weights, grads, strict=True)]

    compiled = jax.jit(
        update, in_shardings=(cuts, rows), out_shardings=(None, cuts), donate_argnums=0
    )

    def step() -> Any:
        loss, weights[:] = jax.block_until_ready(compiled(weights, x))
        return loss

    return timed(step)


def with_dtensor(size: Size) -> Any:
    import torch.distributed.tensor  # noqa: F401  # once, for all that are forked

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(DP * TP) as pool,
    ):
        ranks = [(rank, size, folder) for rank in range(DP * TP)]
        return pool.starmap(dtensor_rank, ranks, chunksize=1)[0]


def dtensor_rank(rank: int, size: Size, folder: str) -> Any:
    import torch
    from torch.distributed import init_device_mesh, init_process_group
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.set_num_threads(1)
    init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=DP * TP)
    mesh, rows = init_device_mesh("cpu", (DP, TP)), [Shard(0), Replicate()]

    def spread(array: Any, placements: list[Any]) -> Any:
        return distribute_tensor(torch.from_numpy(array), mesh, placements, src_data_rank=None)

    x, weights = start_values(size)
    weights = [
        spread(w, [Replicate(), Shard(1 - i % 2)]).requires_grad_() for i, w in enumerate(weights)
    ]

    def step() -> Any:
        loss = forward(spread(x, rows), weights, torch.relu, lambda y: y.redistribute(mesh, rows))
        grads = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for w, grad in zip(weights, grads, strict=True):
                w.sub_(grad.redistribute(mesh, w.placements), alpha=RATE)
            return loss.full_tensor()

    return timed(step, seconds=0)  # all ranks must take the same number of steps


if __name__ == "__main__":
    peer = {"numpy": with_numpy, "jax": with_jax, "dtensor": with_dtensor}[sys.argv[1]]
    print(json.dumps([peer(size) for size in (SMALL, LARGE)]))
