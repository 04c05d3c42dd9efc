//! Fits a line to samples that are shared among the ranks.

use tensorlane::{Reduce, Result, World};

const SAMPLES: usize = 1000;

fn main() -> Result<()> {
    let world = World::join()?;
    let everyone = world.group("all", 0..world.size())?;
    let share = (world.rank()..SAMPLES).step_by(world.size());
    let xs: Vec<f64> = share.map(|index| index as f64 / SAMPLES as f64).collect();

    let mut weights = [0.0; 2];
    let mut gradient = world.zeros::<f64>([2])?;
    for _ in 0..200 {
        let sums = gradient.as_mut_slice();
        sums.fill(0.0);
        for x in &xs {
            let y = 3.0 * x + 0.5;
            let error = weights[0] * x + weights[1] - y;
            sums[0] += error * x;
            sums[1] += error;
        }
        everyone.all_reduce_in_place(&mut gradient, Reduce::Sum)?;
        for (weight, sum) in weights.iter_mut().zip(gradient.as_slice()) {
            *weight -= sum / SAMPLES as f64;
        }
    }
    println!("{} samples here, y = {:.3} x + {:.3}", xs.len(), weights[0], weights[1]);
    world.close()
}
