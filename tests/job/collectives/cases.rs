//! Seeded random calls, against a reference that any member can work out alone.

use std::ops::Range;

use fastrand::Rng;
use tensorlane::{Complex, Element, Group, Reduce, bf16, f16};

use crate::harness::*;

const OPERATIONS: usize = 11;

/// Elements are small whole numbers, so that sums and products are exact in any order.
fn element(seed: u64, member: usize, index: usize) -> f64 {
    let mixed =
        (seed << 48 ^ (member as u64) << 32 ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    [1.0, 1.0, 1.0, 2.0, 1.0, 2.0, 1.0, 0.0][(mixed >> 61) as usize]
}

fn reduced(reduce: Reduce, values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    match reduce {
        Reduce::Sum => values.sum(),
        Reduce::Product => values.product(),
        Reduce::Min => values.fold(f64::MAX, f64::min),
        Reduce::Max => values.fold(f64::MIN, f64::max),
        _ => values.sum::<f64>() / count,
    }
}

struct Case<'a> {
    world: &'a World,
    group: &'a Group,
    rng: &'a mut Rng,
    operation: usize,
    bytes: usize,
}

impl Case<'_> {
    fn run<T: Element>(self, reduces: &[Reduce], from: fn(f64) -> T) -> Result<()> {
        let Self { world, group, rng, operation, bytes } = self;
        let me = group.index();
        let size = group.ranks().len();
        let seed = rng.u64(..1 << 16);
        let root = rng.usize(..size);
        let reduce = *rng.choice(reduces).unwrap();
        let len = (bytes / size_of::<T>()).next_multiple_of(if matches!(operation, 6 | 8) {
            size
        } else {
            1
        });
        let of = |member, range: Range<usize>| range.map(move |it| from(element(seed, member, it)));
        let up_to = |members: usize, range: Range<usize>| {
            let elements = |index| (0..members).map(move |member| element(seed, member, index));
            Vec::from_iter(range.map(|index| from(reduced(reduce, elements(index)))))
        };
        let all = |range| up_to(size, range);
        let own = Vec::from_iter(of(me, 0..len));
        let part = len * me / size..len * (me + 1) / size;
        // Members differ in whether their tensors are registered.
        let is_registered = rng.u64(..) >> me & 1 == 1;
        let input = if is_registered {
            world.tensor([len], &own)
        } else {
            Tensor::from_slice([len], &own)
        }?;
        let mut own = world.register([len], own)?;
        let (result, expected) = match operation {
            0 => (group.all_reduce(&input, reduce)?, all(0..len)),
            1 => (group.all_reduce_in_place(&mut own, reduce).map(|()| own.freeze())?, all(0..len)),
            2 => match group.reduce(root, &input, reduce)? {
                Some(result) if me == root => (result, all(0..len)),
                None if me != root => return Ok(()),
                wrong => panic!("member {me} got {wrong:?} with root {root}"),
            },
            3 => (group.reduce_scatter(&input, reduce)?, all(part)),
            4 => (group.all_gather(&input)?, (0..size).flat_map(|it| of(it, 0..len)).collect()),
            5 => (
                group.broadcast(root, &mut own).map(|()| own.freeze())?,
                of(root, 0..len).collect(),
            ),
            6 => {
                (group.all_to_all(&input)?, (0..size).flat_map(|it| of(it, part.clone())).collect())
            }
            7 => match group.gather(root, &input)? {
                Some(all) if me == root => (all, (0..size).flat_map(|it| of(it, 0..len)).collect()),
                None if me != root => return Ok(()),
                wrong => panic!("member {me} got {wrong:?} with root {root}"),
            },
            8 => {
                let mut into = world.zeros::<T>([part.len()])?;
                group.scatter(root, (me == root).then_some(&input), &mut into)?;
                (into.freeze(), of(root, part).collect())
            }
            9 => (group.scan(&input, reduce)?, up_to(me + 1, 0..len)),
            _ => {
                let mut values = own.as_slice().to_vec();
                group.all_reduce_slice(&mut values, reduce)?;
                (Tensor::from_slice([len], &values)?, all(0..len))
            }
        };
        let is_right = result.as_slice::<T>()? == expected;
        assert!(
            is_right,
            "operation {operation}, {reduce:?} of {input:?}, member {me} of {size}, root {root}"
        );
        Ok(())
    }
}

/// Each operation at sizes on both sides of every change of algorithm. `COLLECTIVE_ROUNDS` repeats
/// it.
pub fn run_cases(world: &World, group: &Group, seed: u64) {
    use Reduce::*;
    const ALL: &[Reduce] = &[Sum, Product, Min, Max, Mean];
    let rounds = std::env::var("COLLECTIVE_ROUNDS").map_or(1, |it| it.parse().unwrap());
    let most = if is_emulated() { 400 << 10 } else { 1500 << 10 };
    let scales = [0..1, 1..100, 900..1200, 1200..80_000, 260 << 10..most];
    let rng = &mut Rng::with_seed(seed);
    for (operation, scale) in
        (0..OPERATIONS * rounds).flat_map(|it| scales.clone().map(|scale| (it % OPERATIONS, scale)))
    {
        let bytes = rng.usize(scale);
        let dtype = rng.u8(..15);
        let case = Case { world, group, rng, operation, bytes };
        match dtype {
            0 => case.run(ALL, |it| f16::from_f32(it as f32)),
            1 => case.run(ALL, |it| bf16::from_f32(it as f32)),
            2 => case.run(ALL, |it| it as f32),
            3 => case.run(ALL, |it| it),
            // Negative numbers, for the order of signed ones.
            4 => case.run(&[Min, Max], |it| it as i8 - 1),
            5 => case.run(&ALL[..4], |it| it as i64 as i16),
            6 => case.run(&ALL[..4], |it| it as i32),
            7 => case.run(&ALL[..4], |it| it as i64),
            8 => case.run(&ALL[..4], |it| it as i64 as u8),
            9 => case.run(&ALL[..4], |it| it as i64 as u16),
            10 => case.run(&ALL[..4], |it| it as u32),
            11 => case.run(&ALL[..4], |it| it as u64),
            12 => case.run(&[Sum, Mean], |it| Complex::new(it as f32, -it as f32)),
            13 => case.run(&[Sum, Product, Mean], |it| Complex::new(it, 0.0)),
            _ => case.run(&[Min, Max], |it| it > 0.0),
        }
        .unwrap();
    }
}
