import numpy as np

import tensorlane

with tensorlane.join() as world:
    group = world.group("all")
    x = np.array([world.rank, 10 * world.rank])
    gathered = group.all_gather(x).numpy()
    group.all_reduce(x, "sum")
    print(f"gathered {gathered.tolist()}, sum {x.tolist()}")
