import numpy as np

import tensorlane

with tensorlane.join() as world:
    if world.rank == 0:
        x = np.arange(6, dtype=np.float32).reshape(2, 3)
        world.send(1, "x", x)
    elif world.rank == 1:
        x = world.recv(0, "x").numpy()
        print(f"rank 1 of {world.size} got {x.tolist()}")
