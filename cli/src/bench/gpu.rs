//! The benchmarks of tensors in GPU memory. Each checks what its timed calls left, and then one more
//! call with fresh data.

use tensorlane::{Gpu, GpuTensor, Reduce, Result, Tensor, World};
use tensorlane_base::ensure;

use super::case::Case;
use super::payload::Payload::Pattern;

const NAME: &str = "bench";

/// Opens the GPU on the first `ranks` ranks. Rank 0 goes first, so that a missing GPU is reported
/// only once.
pub fn check(world: &World, ranks: usize) -> Result<()> {
    if world.rank() > 0 {
        world.recv(0, "gpu")?;
    }
    world.gpu()?;
    (1..ranks)
        .filter(|_| world.rank() == 0)
        .try_for_each(|to| world.send(to, "gpu", Tensor::scalar(true)))
}

fn pattern(world: &World, seed: usize, len: usize) -> Result<GpuTensor> {
    let mut bytes = world.empty([len])?;
    Pattern(seed as u64).write(bytes.as_mut_slice());
    world.gpu()?.upload(&bytes.freeze())
}

fn verify(gpu: &Gpu, tensor: &GpuTensor, seed: usize) -> Result<()> {
    Pattern(seed as u64).check(gpu.download(tensor)?.as_slice()?)
}

/// Verifies the last timed tensor from the peer, and then exchanges and verifies a fresh one.
fn conclude(world: &World, case: Case, last: Option<&GpuTensor>) -> Result<()> {
    let gpu = world.gpu()?;
    let peer = 1 - world.rank();
    last.map_or(Ok(()), |last| verify(&gpu, last, peer))?;
    gpu.send(peer, NAME, &pattern(world, 2, case.bytes)?)?;
    verify(&gpu, &gpu.recv(peer, NAME)?, 2)
}

pub fn latency(world: &World, case: Case) -> Result<Vec<f64>> {
    let gpu = world.gpu()?;
    let rank = world.rank();
    let peer = 1 - world.rank();
    let source = pattern(world, rank, case.bytes)?;
    let mut into = gpu.zeros::<u8>([case.bytes])?;
    let times = case.time(2, |_, clock| {
        clock();
        (0..2).try_for_each(|sender| match sender == rank {
            true => gpu.send(peer, NAME, &source),
            false => gpu.recv_into(peer, NAME, &mut into),
        })
    })?;
    conclude(world, case, Some(&into)).map(|()| times)
}

pub fn bandwidth(world: &World, case: Case) -> Result<Vec<f64>> {
    let gpu = world.gpu()?;
    let sends = world.rank() == 0;
    let mut tensor =
        if sends { pattern(world, 0, case.bytes)? } else { gpu.zeros::<u8>([case.bytes])? };
    let window = if case.bytes <= 1 << 20 { 64 } else { 1 };
    let times = case.time(window, |_, clock| {
        if sends {
            (0..window).try_for_each(|_| gpu.send(1, NAME, &tensor))?;
            clock();
            world.recv(1, "ack").map(drop)
        } else {
            (0..window).try_for_each(|_| gpu.recv_into(0, NAME, &mut tensor))?;
            world.send(0, "ack", Tensor::scalar(true))
        }
    })?;
    conclude(world, case, (!sends).then_some(&tensor)).map(|()| times)
}

pub fn all_reduce(world: &World, case: Case) -> Result<Vec<f64>> {
    let gpu = world.gpu()?;
    let group = world.group(NAME, 0..world.size())?;
    let size = world.size();
    // Small whole numbers, whose sums are exact.
    let values = |seed: usize, times: usize| {
        let values =
            Vec::from_iter((0..case.bytes / 4).map(|at| ((seed + at) % 128 * times) as f32));
        world.tensor([values.len()], &values)
    };
    let verify = |sum: &GpuTensor, seed| {
        let is_right = gpu.download(sum)? == values(seed, size * (size + 1) / 2)?;
        ensure!(is_right, Internal, "a sum of {} bytes is wrong", case.bytes);
        Ok(())
    };
    let source = gpu.upload(&values(0, world.rank() + 1)?)?;
    let mut sum = source.clone();
    let times = case.time(1, |_, clock| {
        clock();
        group.all_reduce_gpu(&source, Reduce::Sum).map(|it| sum = it)
    })?;
    verify(&sum, 0)?;
    let fresh = gpu.upload(&values(1, world.rank() + 1)?)?;
    verify(&group.all_reduce_gpu(&fresh, Reduce::Sum)?, 1).map(|()| times)
}

/// The root changes each time, so that no call can start before the last has arrived.
pub fn broadcast(world: &World, case: Case) -> Result<Vec<f64>> {
    let gpu = world.gpu()?;
    let group = world.group(NAME, 0..world.size())?;
    let mut tensor = pattern(world, world.rank(), case.bytes)?;
    let times = case.time(1, |number, clock| {
        clock();
        group.broadcast_gpu(number as usize % world.size(), &mut tensor)
    })?;
    verify(&gpu, &tensor, 1)?;
    tensor = pattern(world, world.rank(), case.bytes)?;
    group.broadcast_gpu(0, &mut tensor)?;
    verify(&gpu, &tensor, 0).map(|()| times)
}
