import numpy as np

import tensorlane

SAMPLES = 1000

with tensorlane.join() as world:
    everyone = world.group("all")
    x = np.arange(world.rank, SAMPLES, world.size) / SAMPLES  # this rank's share
    y = 3 * x + 0.5

    weights = np.zeros(2)
    for _ in range(200):
        error = weights[0] * x + weights[1] - y
        gradient = np.array([error @ x, error.sum()])
        everyone.all_reduce(gradient, "sum")
        weights -= gradient / SAMPLES
    print(f"{len(x)} samples here, y = {weights[0]:.3f} x + {weights[1]:.3f}")
