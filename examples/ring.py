import numpy as np

import tensorlane

with tensorlane.join() as world:
    right = (world.rank + 1) % world.size
    left = (world.rank - 1) % world.size
    world.send(right, "activations", np.full((1024, 1024), world.rank, np.float32))
    x = world.recv(left, "activations").numpy()
    print(f"got {x.dtype}{list(x.shape)}, full of {x[0, 0]}")
