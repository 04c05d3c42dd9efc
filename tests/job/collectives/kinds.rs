//! The calls whose members differ in their counts, the other reductions, and splitting a group.

use ErrorKind::*;
use tensorlane::Reduce;

use super::everyone;
use crate::harness::*;

const SIZE: usize = 3;

/// Rows of two elements, which say whose they are and whom they are for.
fn rows(from: usize, to: usize, count: usize) -> Vec<u32> {
    Vec::from_iter((0..2 * count).map(|index| (from << 28 | to << 24 | index) as u32))
}

fn matrix(values: &[u32]) -> Tensor {
    Tensor::from_slice([values.len() / 2, 2], values).unwrap()
}

#[test]
fn each_member_may_have_its_own_count_even_none() {
    Job::of(SIZE).run(|world| {
        let group = everyone(&world, "all");
        let me = group.index();
        for scale in [1, if is_emulated() { 10_000 } else { 100_000 }] {
            let count = |from: usize, to: usize| (from + 2 * to) % 3 * scale;
            let joined = |part: &dyn Fn(usize) -> Vec<u32>| {
                matrix(&(0..SIZE).flat_map(part).collect::<Vec<_>>())
            };
            let counts = Vec::from_iter((0..SIZE).map(|from| count(from, 0)));
            let own = matrix(&rows(me, 0, counts[me]));
            let all = joined(&|from| rows(from, 0, counts[from]));
            let gathered = (all.clone(), counts.clone());
            assert!(group.all_gatherv(&own)? == gathered);
            assert!(group.gatherv(1, &own)? == (me == 1).then_some(gathered));

            let mut part = world.zeros::<u32>([counts[me], 2])?;
            group.scatterv(2, (me == 2).then_some((&all, &counts[..])), &mut part)?;
            assert!(part.freeze() == own);
            assert!(group.reduce_scatterv(&all, &counts, Reduce::BitXor)? == own);

            let sent = Vec::from_iter((0..SIZE).map(|to| count(me, to)));
            let received = Vec::from_iter((0..SIZE).map(|from| count(from, me)));
            let swapped = group.all_to_allv(&joined(&|to| rows(me, to, sent[to])), &sent)?;
            assert!(swapped == (joined(&|from| rows(from, me, received[from])), received));
        }
        world.barrier()
    });
}

#[test]
fn counts_and_rows_that_do_not_agree_fail_on_every_member() {
    Job::of(SIZE).run(|world| {
        let is_odd = world.rank() == 1;
        let three = Tensor::from_slice([3], &[1u32; 3])?;
        let counts = if is_odd { [0, 1, 2] } else { [1; 3] };
        let sum = everyone(&world, "a").reduce_scatterv(&three, &counts, Reduce::Sum);
        fails(sum, InvalidArgument, "different counts");
        let own = if is_odd { matrix(&[1; 4]) } else { three.clone() };
        fails(everyone(&world, "b").all_gatherv(&own), InvalidArgument, "rows of 2 uint32");
        let counts = if is_odd { [1, 1, 2] } else { [1; 3] };
        fails(everyone(&world, "c").all_to_allv(&three, &counts), InvalidArgument, "add up to 4");
        let mut part = world.zeros::<u32>([1 + usize::from(is_odd)])?;
        let dealt = everyone(&world, "d").scatterv(0, Some((&three, &[1; 3])), &mut part);
        fails(dealt, InvalidArgument, "the destination is uint32[2]");
        world.barrier()
    });
}

#[test]
fn bits_scans_and_locations() {
    Job::of(SIZE).run(|world| {
        let group = everyone(&world, "all");
        let me = group.index();
        let bits = Tensor::scalar([0b0011u16, 0b0101, 0b1001][me]);
        for (reduce, expected) in
            [(Reduce::BitAnd, 1u16), (Reduce::BitOr, 15), (Reduce::BitXor, 15)]
        {
            assert_eq!(group.all_reduce(&bits, reduce)?, Tensor::scalar(expected));
        }
        assert_eq!(group.exclusive_scan(&bits, Reduce::Sum)?, Tensor::scalar([0u16, 3, 8][me]));

        let nan = f32::NAN;
        let values = [[1.0, 5.0, 2.0, 7.0], [0.5, 5.0, nan, 9.0], [3.0, 5.0, nan, 9.0]][me];
        let values = Tensor::from_slice([4], &values)?;
        let (least, members) = group.all_reduce_loc(&values, Reduce::Min, None)?;
        assert_eq!(format!("{:?}", least.as_slice::<f32>()?), "[0.5, 5.0, NaN, 7.0]");
        assert_eq!(members.as_slice::<i64>()?, [1, 0, 1, 0]);
        let locations = Tensor::from_slice([4], &[-(me as i64); 4])?;
        let (most, found) = group.all_reduce_loc(&values, Reduce::Max, Some(&locations))?;
        assert_eq!(format!("{:?}", most.as_slice::<f32>()?), "[3.0, 5.0, NaN, 9.0]");
        assert_eq!(found.as_slice::<i64>()?, [-2; 4]);

        // The mistake would end a call that another member is still in.
        world.barrier()?;
        fails(group.all_reduce(&values, Reduce::BitOr), InvalidArgument, "not defined for float32");
        world.barrier()
    });
}

#[test]
fn a_split_orders_each_color_by_key_and_can_be_made_again() {
    Job::of(SIZE).run(|world| {
        let all = everyone(&world, "all");
        let rank = world.rank();
        let ends = all.split((rank != 1).then_some(7), -(rank as i64))?;
        assert_eq!(ends.as_ref().map(|it| it.ranks()), (rank != 1).then_some(&[2, 0][..]));
        // The same color, with other members.
        let again = all.split(Some(7 + rank as u64 / 2), 0)?.unwrap();
        assert_eq!(again.ranks(), if rank < 2 { &[0, 1][..] } else { &[2] });
        for group in ends.iter().chain([&again]) {
            let sum = group.all_reduce(&Tensor::scalar(rank as u64), Reduce::Sum)?;
            assert_eq!(sum, Tensor::scalar(group.ranks().iter().sum::<usize>() as u64));
        }
        world.barrier()
    });
}
