import numpy as np

import tensorlane

with tensorlane.join() as world:
    if world.rank == 0:
        world.send(1, "activations", np.ones(4))
    world.barrier()
    if world.rank == 1:
        try:
            world.recv(0, "activation", timeout=1)
        except TimeoutError as error:
            print(error)
        print(world.recv(0, "activations").numpy())
    world.barrier()
