"""A convolution cut along its width on seven devices, which divide nothing here."""

import numpy as np

import shardsim as ms

conv = ms.nn.Conv2d(3, 8, 5, pad_mode="same")
conv.conv2d.shard(((1, 1, 1, 7), (1, 1, 1, 1)))
images = np.random.default_rng(0).normal(size=(2, 3, 12, 30)).astype(np.float32)

plan = ms.plan(conv, images, devices=7)
print(plan)
print("largest difference:", np.abs(plan.run(images).asnumpy() - conv(images).asnumpy()).max())
