import tensorlane

with tensorlane.attach(input()) as world, world.open(0, "weights") as weights:
    print(f"rank {world.rank}, beside a job of {world.size}, read {weights.fetch('w').numpy()}")
