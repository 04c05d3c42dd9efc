//! Fits a line by gradient descent, with the samples shared among the ranks. From the repository's
//! root:
//!
//! ```sh
//! cargo build --release --bins --examples
//! target/release/tensorlane launch -n 3 -- target/release/examples/data_parallel
//! ```

use tensorlane::{Reduce, Result, World};

const SAMPLES: usize = 1200;

fn main() -> Result<()> {
    let world = World::join()?;
    let all = world.group("all", 0..world.size())?;
    let sample = |index: usize| {
        let x = index as f32 / SAMPLES as f32 * 2.0 - 1.0;
        (x, 3.0 * x - 0.5)
    };
    let shard: Vec<_> = (world.rank()..SAMPLES).step_by(world.size()).map(sample).collect();

    // Every rank starts from rank 0's weights, and since sums are the same bits everywhere, stays
    // in step.
    let mut weights = world.zeros::<f32>([2])?;
    weights.as_mut_slice().fill(world.rank() as f32 + 1.0);
    all.broadcast(0, &mut weights)?;

    let mut gradient = world.zeros::<f32>([2])?;
    for _ in 0..200 {
        let now = weights.as_slice();
        let sums = gradient.as_mut_slice();
        sums.fill(0.0);
        for (x, y) in &shard {
            let error = now[0] * x + now[1] - y;
            sums[0] += error * x;
            sums[1] += error;
        }
        all.all_reduce_in_place(&mut gradient, Reduce::Sum)?;
        for (weight, sum) in weights.as_mut_slice().iter_mut().zip(gradient.as_slice()) {
            *weight -= 0.5 * sum / SAMPLES as f32;
        }
    }
    println!("y = {:.3} x {:+.3}", weights.as_slice()[0], weights.as_slice()[1]);
    world.close()
}
