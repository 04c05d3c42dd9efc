use tensorlane_tensor::{DType, Heap, Tensor};

use crate::{refused, try_plan};

#[test]
fn a_feed_is_checked_and_narrowed() {
    let lines = "x Placeholder shape=shape{dim{size:-1}dim{size:2}}; n Placeholder dtype=type:3";
    let feeds = try_plan(lines, "x n:0 ->").unwrap().feeds;
    let accept = |feed: usize, tensor: Result<Tensor, _>| feeds[feed].accept(tensor?, &Heap);

    let row = Tensor::from_slice([1, 2], &[0.5f32, f32::INFINITY]);
    assert_eq!(accept(0, row.clone()), row);
    assert_eq!(accept(0, Tensor::from_slice([1, 2], &[0.5f64, 1e300])), row);
    let limits = Tensor::from_slice([2], &[i32::MIN, i32::MAX].map(i64::from));
    assert_eq!(accept(1, limits), Tensor::from_slice([2], &[i32::MIN, i32::MAX]));

    let flat = Tensor::from_slice([2], &[0f64; 2]);
    refused(accept(0, flat), "wrong shape: 'x' takes float32[?, 2], but was fed float64[2]");
    refused(accept(0, Tensor::from_slice([1, 2], &[0, 0])), "wrong dtype: 'x' takes float32");
    let large = Tensor::from_slice([2], &[1, 1i64 << 31]);
    refused(accept(1, large), "'n' takes int32, but was fed int64[2]: 2147483648 does not fit");
}

#[test]
fn the_readers_of_an_unknown_op_type_its_feed() {
    let lines = "it Iterator; a Neg it:1; b Neg it:1 T=type:DT_INT32";
    let feeds = try_plan(lines, "it:1 it:0 -> a").unwrap().feeds;
    assert_eq!((&*feeds[0].name, feeds[0].dtype, feeds[1].dtype), ("it:1", Some(DType::F32), None));
    refused(try_plan(lines, "it:1 -> a b"), "node 'b' (Neg) reads 'it:1' as int32");
}
