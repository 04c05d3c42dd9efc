import numpy as np

import tensorlane

with tensorlane.join() as world:
    world.publish("weights", {"w": np.arange(4.0)}, version=1)
    print(world.invite(), flush=True)
    world.next_departure()
