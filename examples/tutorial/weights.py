import numpy as np

import tensorlane

with tensorlane.join() as world:
    if world.rank == 0:
        w = np.arange(8, dtype=np.float32).reshape(4, 2)
        world.publish("model", {"w": w}, version=1)
    else:
        with world.open(0, "model", at_least=1) as model:
            row = model.fetch("w", tensorlane.Part.slice(0, world.rank, world.rank + 1))
            print(f"version {model.version}: {row.numpy().tolist()}")
    world.barrier()  # rank 0 stays until the others have read
