//! Collectives on GPUs, against the same ones on hosts.

use tensorlane::{Complex, Element, Reduce, bf16, f16};

use super::*;

/// A call on more bytes than this does not go through the host.
const LARGE: usize = 256 << 10;

/// Small numbers, whose sums and products are exact in any order.
fn values<T: Element>(world: &World, len: usize, make: impl Fn(i8) -> T) -> Tensor {
    let values = (0..len).map(|at| make(((at * 7 + world.rank() * 3) % 5) as i8 - 2));
    world.tensor([len], &Vec::from_iter(values)).unwrap()
}

fn large<T: Element>(world: &World, make: impl Fn(i8) -> T) -> Tensor {
    values(world, LARGE / size_of::<T>() + 33, make)
}

#[test]
fn results_are_those_of_the_host() {
    use Reduce::*;
    with_gpus(if cuda::is_real() { 3 } else { 5 }).run(|world| {
        let gpu = world.gpu()?;
        for size in (1..=world.size()).filter(|&size| world.rank() < size) {
            let group = world.group(&format!("first {size}"), (0..size).rev())?;
            let cases = [
                (values(&world, 100_003, f32::from), &[Sum, Min][..]),
                (values(&world, 2, f64::from), &[Mean]),
                (large(&world, f64::from), &[Mean, Product]),
                (values(&world, 0, f32::from), &[Sum]),
                (large(&world, |it| f16::from_f32(f32::from(it) / 3.0)), &[Mean]),
                (large(&world, |it| bf16::from_f32(it.into())), &[Sum, Max]),
                (large(&world, |it| it * 60), &[Sum, Min]),
                (large(&world, i64::from), &[Product, Max, BitXor]),
                (large(&world, |it| it > 0), &[Max]),
                (large(&world, |it| Complex::new(f32::from(it), 1.0)), &[Sum, Product]),
            ];
            for (tensor, reduces) in cases {
                let mut own = gpu.upload(&tensor)?;
                for &reduce in reduces {
                    let got = gpu.download(&group.all_reduce_gpu(&own, reduce)?)?;
                    assert!(
                        got == group.all_reduce(&tensor, reduce)?,
                        "{reduce:?} of {tensor:?} on {size}"
                    );
                }
                let root = tensor.len() % size;
                let kept = own.clone();
                group.broadcast_gpu(root, &mut own)?;
                let all = group.all_gather(&tensor)?;
                let all = all.as_bytes()?;
                let len = tensor.as_bytes()?.len();
                assert_eq!(gpu.download(&own)?.as_bytes()?, &all[root * len..][..len]);
                assert_eq!(gpu.download(&kept)?, tensor);
            }
        }
        world.barrier()
    });
}

#[test]
fn more_members_than_one_launch_reads_are_reduced_in_full_precision() {
    with_gpus(10).run(|world| {
        let gpu = world.gpu()?;
        let group = world.group("all", 0..10)?;
        // In bfloat16, 256 + 1 is 256.
        let own = bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 });
        let sum = group.all_reduce_gpu(&gpu.upload(&large(&world, |_| own))?, Reduce::Sum)?;
        assert!(gpu.download(&sum)? == large(&world, |_| bf16::from_f32(265.0)));
        world.barrier()
    });
}

#[test]
fn a_call_on_a_gpu_does_not_match_one_on_a_host() {
    with_gpus(2).run(|world| {
        let group = world.group("all", 0..2)?;
        let tensor = values(&world, 8, f32::from);
        let outcome = match world.rank() {
            0 => group.all_reduce(&tensor, Reduce::Sum).map(drop),
            _ => group.all_reduce_gpu(&world.gpu()?.upload(&tensor)?, Reduce::Sum).map(drop),
        };
        let error = fails(outcome, ErrorKind::InvalidArgument, "all_reduce_gpu(sum, 8 of float32)");
        assert!(error.to_string().contains("all_reduce(sum, 8 of float32)"));
        world.barrier()
    });
}
