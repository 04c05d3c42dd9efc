//! Products and convolutions too large to record, which are done in tiles, blocks and parts. They
//! are of small whole numbers, so every order of summing gives what the definition does.

use tensorlane_formats::proto::attr_value::{ListValue, Value};
use tensorlane_tensor::{DType, Tensor};

use super::{Dirty, build, call, dtype, node};

fn whole_numbers(dims: &[usize]) -> (Tensor, Vec<f32>) {
    let number = |at: usize| ((at * at / 7 + at * 5 + dims[0]) % 11) as f32 - 5.0;
    let values: Vec<_> = (0..dims.iter().product()).map(number).collect();
    (Tensor::from_slice(dims, &values).unwrap(), values)
}

fn run(op: &str, attrs: &[(&str, Value)], inputs: &[&Tensor]) -> Vec<f32> {
    let def = node(op, attrs.iter().cloned().chain([("T", dtype(DType::F32))]));
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    let outputs = call(&*build(&def, &inputs, 0).unwrap(), &inputs, 0, &Dirty(1 << 26));
    outputs.unwrap()[0].as_slice().unwrap().to_vec()
}

#[test]
fn products_in_parts_are_whole() {
    for ([m, k, n], flip) in [[700, 500, 150], [30, 1700, 1000]].into_iter().zip([true, false]) {
        let (a, left) = whole_numbers(&if flip { [k, m] } else { [m, k] });
        let (b, right) = whole_numbers(&if flip { [k, n] } else { [n, k] });
        let attrs = [("transpose_a", Value::B(flip)), ("transpose_b", Value::B(!flip))];
        let got = run("MatMul", &attrs, &[&a, &b]);
        for (i, j) in (0..m * n).step_by(37).map(|at| (at / n, at % n)) {
            let term = |l| match flip {
                true => left[l * m + i] * right[l * n + j],
                false => left[i * k + l] * right[j * k + l],
            };
            assert_eq!(got[i * n + j], (0..k).map(term).sum::<f32>(), "{m}x{k}x{n} at {i}, {j}");
        }
    }
}

#[test]
fn convolutions_and_their_gradients_follow_the_definition() {
    // The input, the filter, the strides, the dilations, and the padding on every side.
    for (image, filter, strides, dilations, pad) in [
        ([1, 1, 700, 1], [1, 256, 1, 36], [1, 3], [1, 1], 0),
        ([2, 1, 900, 1], [1, 67, 1, 1], [1, 2], [1, 1], 0),
        ([2, 30, 70, 8], [3, 39, 8, 8], [1, 1], [1, 1], 2),
        ([1, 13, 14, 33], [3, 3, 33, 3], [1, 1], [1, 1], 1),
        ([3, 9, 20, 5], [2, 3, 5, 17], [2, 3], [2, 2], 1),
        ([2, 8, 9, 6], [3, 2, 2, 27], [1, 1], [1, 2], 1),
        ([1, 5, 6, 40], [2, 2, 20, 4], [1, 1], [1, 1], 0),
        ([2, 25, 24, 3], [3, 3, 1, 6], [1, 1], [2, 1], 2),
        ([2, 3, 2, 4], [3, 3, 2, 10], [2, 1], [1, 1], 9),
    ] {
        let [batch, height, width, channels] = image;
        let [rows, columns, depth, filters] = filter;
        let [down, across] = [0, 1].map(|axis| {
            let reach = (filter[axis] - 1) * dilations[axis] + 1;
            (image[axis + 1] + 2 * pad - reach) / strides[axis] + 1
        });
        let (x, input) = whole_numbers(&image);
        let (w, weights) = whole_numbers(&filter);
        let (g, gradient) = whole_numbers(&[batch, down, across, filters]);
        let mut want = [&gradient, &input, &weights].map(|like| vec![0.0; like.len()]);
        for (pixel, tap) in
            (0..batch * down * across).flat_map(|it| (0..rows * columns).map(move |tap| (it, tap)))
        {
            let row = (pixel / across % down * strides[0] + tap / columns * dilations[0])
                .wrapping_sub(pad);
            let column =
                (pixel % across * strides[1] + tap % columns * dilations[1]).wrapping_sub(pad);
            if row >= height || column >= width {
                continue;
            }
            let corner = ((pixel / across / down * height + row) * width + column) * channels;
            for f in 0..filters {
                let first = corner + f / (filters * depth / channels) * depth;
                for c in 0..depth {
                    let o = pixel * filters + f;
                    let i = first + c;
                    let k = (tap * depth + c) * filters + f;
                    want[0][o] += input[i] * weights[k];
                    want[1][i] += gradient[o] * weights[k];
                    want[2][k] += gradient[o] * input[i];
                }
            }
        }
        let list = |values: &[usize]| {
            let i = values.iter().map(|&value| value as i64).collect();
            Value::List(ListValue { i, ..ListValue::default() }.into())
        };
        let attrs = [
            ("strides", list(&[1, strides[0], strides[1], 1])),
            ("dilations", list(&[1, dilations[0], dilations[1], 1])),
            ("padding", Value::S(b"EXPLICIT".into())),
            ("explicit_paddings", list(&[0, 0, pad, pad, pad, pad, 0, 0])),
        ];
        let sizes = |dims: [usize; 4]| Tensor::from_slice([4], &dims.map(|it| it as i32)).unwrap();
        let got = [
            run("Conv2D", &attrs, &[&x, &w]),
            run("Conv2DBackpropInput", &attrs, &[&sizes(image), &w, &g]),
            run("Conv2DBackpropFilter", &attrs, &[&x, &sizes(filter), &g]),
        ];
        assert_eq!([0, 1, 2].map(|at| got[at] == want[at]), [true; 3], "{image:?} by {filter:?}");
    }
}
