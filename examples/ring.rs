//! Each rank passes a tensor to the next. From the repository's root:
//!
//! ```sh
//! cargo build --release --bins --examples
//! target/release/tensorlane launch -n 3 -- target/release/examples/ring
//! ```

use tensorlane::{Result, World};

fn main() -> Result<()> {
    let world = World::join()?;
    let rank = world.rank();
    let size = world.size();

    let mut x = world.zeros::<f32>([1024, 1024])?;
    x.as_mut_slice().fill(rank as f32);
    world.send((rank + 1) % size, "activations", x.freeze())?;

    let y = world.recv((rank + size - 1) % size, "activations")?;
    println!("got {y:?}, full of {}", y.as_slice::<f32>()?[0]);
    world.close()
}
