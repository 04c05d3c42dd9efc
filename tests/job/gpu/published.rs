//! Sets that are published from a GPU, or read to one.

use tensorlane::{Part, Transport::*, Version};

use super::*;

const ROWS: usize = 5;

/// Every part of the same tensors, from both kinds of set to both kinds of memory, on the publisher too.
pub fn read_every_way(world: World) -> Result<()> {
    let gpu = world.gpu()?;
    let tensors = [
        ("small", pattern(&world, 1, 15).reshape([ROWS, 3])?),
        ("empty", pattern(&world, 2, 0).reshape([ROWS, 0])?),
        ("large", pattern(&world, 3, ROWS * (MIB + 1)).reshape([ROWS, MIB + 1])?),
    ];
    if world.rank() == 0 {
        world.publish_set("host", 1, tensors.clone())?;
        let upload = |(name, it): &(&'static str, Tensor)| Ok((*name, gpu.upload(it)?));
        let mut uploaded = tensors.iter().map(upload).collect::<Result<Vec<_>>>()?;
        gpu.publish_set("gpu", 1, uploaded.iter().map(|(name, it)| (name, it)))?;
        User::of(&gpu).fill(gpu.address_mut(&mut uploaded[0].1)?, 0, 15);
    }
    let on_host = world.open_set(0, "host", Version::AtLeast(1))?;
    let on_gpu = world.open_set(0, "gpu", Version::AtLeast(1))?;
    assert!(on_gpu.list().eq(on_host.list()));
    let mut parts = vec![("large", Part::slice(1, 7..MIB)), ("small", Part::slice(1, 1..1))];
    for (name, _) in &tensors {
        let choices = [Part::all(), Part::slice(0, 1..4), Part::blocks(0, [4, 0, 2])];
        parts.extend(choices.map(|part| (*name, part)));
    }
    let wanted = on_host.read(parts.clone())?;
    assert!(on_gpu.read(parts.clone())? == wanted);
    for set in [&on_host, &on_gpu] {
        let read = gpu.read(set, parts.clone())?;
        assert!(read.iter().map(|it| gpu.download(it).unwrap()).eq(wanted.clone()));
    }
    let mut into = world.zeros::<u8>([2, 3])?;
    on_gpu.read_into([("small", Part::placed_blocks(0, [(4, 1)]), &mut into)])?;
    assert_eq!(into.as_slice(), [&[0; 3], &tensors[0].1.as_slice::<u8>()?[12..]].concat());

    world.barrier()?;
    world.withdraw("gpu")?;
    world.barrier()?;
    assert!(on_gpu.read([("large", Part::all())])? == [tensors[2].1.clone()]);
    drop(on_gpu);
    eventually(|| gpu.memory_usage().in_use == 0);
    world.barrier()
}

#[test]
fn parts_are_read_by_ipc() {
    with_gpus(2).over(Shm).run(read_every_way);
}

#[test]
fn parts_are_staged() {
    with_gpus(2).over(Tcp).run(read_every_way);
}
