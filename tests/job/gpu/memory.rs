//! When a GPU's memory is reused, and what happens when there is none left.

use ErrorKind::*;

use super::*;

#[test]
fn memory_that_a_kernel_is_yet_to_write_is_given_only_to_later_kernels() {
    // CUDA forbids a host function to wait for another stream's copy, as `hold` does here.
    if !has_double() {
        return;
    }
    with_gpus(1).run(|world| {
        let gpu = world.gpu()?;
        // The driver may wait for the stream before it allocates, so the arena gets its room first.
        drop(gpu.zeros::<u8>([8 * MIB])?);
        drop(gpu.download(&on_gpu(&world, 0, 1))?);
        let user = User::of(&gpu);
        let mut dropped = on_gpu(&world, 0, MIB);
        let held = user.hold();
        let address = gpu.address_mut(&mut dropped)?;
        user.fill(address, 7, MIB);
        drop(dropped);
        let uploaded = on_gpu(&world, 1, MIB);
        let zeros = gpu.zeros::<u8>([MIB])?;
        assert!(uploaded.address() != address && zeros.address() == address);
        drop(held);
        assert_on_gpu(&gpu, &uploaded, 1, MIB);
        assert_eq!(gpu.download(&zeros)?, world.zeros::<u8>([MIB])?.freeze());
        Ok(())
    });
}

#[test]
fn a_tensor_on_offer_is_neither_reused_nor_written() {
    with_gpus(2).run(|world| {
        let gpu = world.gpu()?;
        if world.rank() == 1 {
            await_signal(&world, 0);
            assert_on_gpu(&gpu, &gpu.recv(0, "x")?, 1, MIB);
            return world.close();
        }
        let mut tensor = on_gpu(&world, 1, MIB);
        gpu.send(1, "x", &tensor)?;
        let offered = tensor.address();
        let own = gpu.address_mut(&mut tensor)?;
        User::of(&gpu).fill(own, 7, 1);
        let copy = gpu.download(&tensor)?;
        let more = gpu.zeros::<u8>([MIB])?;
        assert!(own != offered && more.address() != offered);
        assert_eq!(copy.as_bytes()?[..2], [7, pattern(&world, 1, MIB).as_bytes()?[1]]);
        assert_eq!(gpu.memory_usage().in_use, 3 * MIB);
        signal(&world, 1);
        eventually(|| gpu.memory_usage().in_use == 2 * MIB);
        Ok(())
    });
}

#[test]
fn running_out_gives_the_sizes_and_is_recovered_from() {
    with_gpus(1).with("TENSORLANE_GPU_LIMIT", "8MiB").run(|world| {
        let gpu = world.gpu()?;
        let held = gpu.zeros::<u8>([6 * MIB])?;
        let figures = "no room for 3 MiB on the GPU: this rank's tensors hold 6 MiB of the 6 MiB that it \
                       has reserved, its limit is 8 MiB (TENSORLANE_GPU_LIMIT)";
        fails(gpu.zeros::<u8>([3 * MIB]), ResourceExhausted, figures);
        drop(held);
        assert_on_gpu(&gpu, &on_gpu(&world, 1, 8 * MIB), 1, 8 * MIB);
        let warm = gpu.memory_usage();
        (0..100).try_for_each(|round| gpu.zeros::<u8>([round * 80_000]).map(drop))?;
        assert_eq!(gpu.memory_usage(), warm);
        fails(gpu.upload(&Tensor::from_strings([], &["a"])?), InvalidArgument, "strings");
        Ok(())
    });
}

#[test]
fn more_than_the_gpu_has_is_an_error() {
    with_gpus(1).with("TENSORLANE_GPU_LIMIT", "1PiB").run(|world| {
        for len in [1 << 40, 1 << 62] {
            fails(world.gpu()?.zeros::<u8>([len]), ResourceExhausted, "of the GPU's");
        }
        Ok(())
    });
}

#[test]
fn a_chunk_that_a_neighbour_has_mapped_is_freed_to_make_room() {
    with_gpus(2).over(Transport::Shm).with("TENSORLANE_GPU_LIMIT", "16MiB").run(|world| {
        let gpu = world.gpu()?;
        // No two of these fit together.
        for (seed, len) in [(1, 10 * MIB), (2, 12 * MIB), (3, 16 * MIB)] {
            if world.rank() == 0 {
                gpu.start_send(1, "x", &on_gpu(&world, seed, len))?.wait()?;
                eventually(|| gpu.memory_usage().in_use == 0);
            } else {
                assert_on_gpu(&gpu, &gpu.recv(0, "x")?, seed, len);
                assert_eq!(gpu.path_from(0).unwrap().path, tensorlane::GpuPath::Ipc);
            }
            assert_eq!(gpu.memory_usage().reserved, len);
        }
        world.barrier()
    });
}
