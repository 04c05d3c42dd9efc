//! Rank 0 sends a tensor to rank 1.

use tensorlane::{Result, World};

fn main() -> Result<()> {
    let world = World::join()?;
    if world.rank() == 0 {
        let mut x = world.zeros::<f32>([2, 3])?;
        x.as_mut_slice().copy_from_slice(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        world.send(1, "x", x.freeze())?;
    } else if world.rank() == 1 {
        let x = world.recv(0, "x")?;
        println!("got {:?} of shape {:?}", x.as_slice::<f32>()?, x.shape());
    }
    world.close()
}
