//! Tensors whose bytes can be checked, and the exchanges that many tests make with them.

use tensorlane::{Tensor, World};

fn word(seed: u64, index: usize) -> [u8; 8] {
    ((seed << 40) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()
}

/// Bytes that depend on `seed` and on their position.
pub fn pattern(world: &World, seed: u64, len: usize) -> Tensor {
    let mut tensor = world.empty([len]).unwrap();
    let (words, rest) = tensor.as_mut_slice().as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, it)| *it = word(seed, index));
    rest.copy_from_slice(&word(seed, len / 8)[..len % 8]);
    tensor.freeze()
}

pub fn is_pattern(tensor: &Tensor, seed: u64, len: usize) -> bool {
    let (words, rest) = tensor.as_slice::<u8>().unwrap().as_chunks();
    tensor.shape() == [len]
        && words.iter().enumerate().all(|(index, it)| *it == word(seed, index))
        && word(seed, len / 8).starts_with(rest)
}

#[track_caller]
pub fn assert_pattern(tensor: &Tensor, seed: u64, len: usize) {
    assert_eq!(tensor.shape(), [len]);
    assert!(is_pattern(tensor, seed, len), "wrong bytes in a tensor of {len}");
}

/// Tells `to` that this rank has come this far, and with that, that all it sent before has arrived.
pub fn signal(world: &World, to: usize) {
    world.send(to, "signal", Tensor::scalar(true)).unwrap();
}

pub fn await_signal(world: &World, from: usize) {
    world.recv(from, "signal").unwrap();
}

/// Sends a tensor of each length to every other rank, and checks those that come from them.
pub fn exchange(world: &World, lens: &[usize]) {
    let others = || (0..world.size()).filter(|&rank| rank != world.rank());
    for &len in lens {
        let ours = pattern(world, world.rank() as u64, len);
        others().for_each(|rank| world.send(rank, "exchange", &ours).unwrap());
        for rank in others() {
            assert_pattern(&world.recv(rank, "exchange").unwrap(), rank as u64, len);
        }
    }
}
