//! What the debugger computes from a tensor.

use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Complex, DType, Element, Tensor};

use crate::kernel::{Built, bytes, per_element, single};
use crate::number::{Number, Scalar, by_dtype};

/// The kernel of a debug op that appears as a node in the user's graph.
pub(crate) fn kernel(node: &Node) -> Built {
    ensure!(
        node.attrs.get_or("debug_urls", Vec::<&str>::new())?.is_empty(),
        Unimplemented,
        "a node cannot have debug_urls; watch its input instead"
    );
    match &*node.op {
        "DebugNanCount" => single(per_element(1), |inputs, _| Ok(nan_count(&inputs[0]))),
        "DebugNumericSummary" => single(per_element(4), |inputs, _| numeric_summary(&inputs[0])),
        _ => single(|_| 0, |inputs, _| Ok(inputs[0].clone())),
    }
}

/// The elements of a tensor that are not finite.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NonFinite {
    /// How many are NaN, or have a NaN component.
    pub nans: usize,
    /// How many are infinite and not NaN.
    pub infinities: usize,
    /// The index of the first that is not finite.
    pub first: usize,
}

impl NonFinite {
    /// Returns `None` if every element is finite.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let found = by_dtype!(tensor.dtype(), half | float | complex, T => {
            Self::among(tensor.as_slice::<T>().ok()?)
        });
        found.ok()?
    }

    fn among<T: Number>(values: &[T]) -> Option<Self> {
        let mut found = None;
        for (first, value) in values.iter().map(|&it| widen(it)).enumerate() {
            if !value.is_finite() {
                let found = found.get_or_insert(Self { first, ..Self::default() });
                *if value.is_nan() { &mut found.nans } else { &mut found.infinities } += 1;
            }
        }
        found
    }
}

#[inline(always)]
fn widen(number: impl Number) -> Complex<f64> {
    match number.to_scalar() {
        Scalar::Signed(it) => (it as f64).into(),
        Scalar::Unsigned(it) => (it as f64).into(),
        Scalar::Single(it) => f64::from(it).into(),
        Scalar::Double(it) => it.into(),
        Scalar::Complex(re, im) => Complex::new(re, im),
    }
}

fn vector<T: Element>(values: &[T]) -> Result<Tensor> {
    Tensor::from_slice([values.len()], values)
}

/// The number of NaNs, as a vector of one int64.
pub fn nan_count(tensor: &Tensor) -> Tensor {
    let count = NonFinite::of(tensor).map_or(0, |it| it.nans);
    Tensor::scalar(count as i64).reshape([1]).expect("a scalar has one element")
}

/// A vector of float64: 1; the number of elements; how many are NaN, -inf, negative, zero, positive
/// and +inf; the least, greatest, mean and variance of the finite ones; the dtype's code; the number
/// of dimensions; and the dimensions. Fails unless the elements are real numbers or bools.
pub fn numeric_summary(tensor: &Tensor) -> Result<Tensor> {
    let figures = match tensor.dtype() {
        DType::Bool => figures(bytes(tensor)),
        dtype => by_dtype!(dtype, int | half | float, T => figures(tensor.as_slice::<T>()?))?,
    };
    let form = [tensor.dtype() as usize, tensor.shape().len()];
    let form = form.iter().chain(tensor.shape()).map(|&it| it as f64);
    vector(&Vec::from_iter([1.0, tensor.len() as f64].into_iter().chain(figures).chain(form)))
}

fn figures<T: Number>(values: &[T]) -> [f64; 10] {
    let all = values.iter().map(|&it| widen(it).re);
    let mut counts = [0usize; 6];
    for value in all.clone() {
        let bounds = [value >= f64::NEG_INFINITY, value >= f64::MIN, value >= 0.0, value > 0.0];
        counts[bounds.into_iter().chain([value > f64::MAX]).map(usize::from).sum::<usize>()] += 1;
    }
    let [nans, lowest, negative, zero, positive, highest] = counts.map(|it| it as f64);
    let finite = all.filter(|it| it.is_finite());
    let count = negative + zero + positive;
    let least = finite.clone().fold(f64::INFINITY, f64::min);
    let greatest = finite.clone().fold(f64::NEG_INFINITY, f64::max);
    let mean = finite.clone().sum::<f64>() / count;
    let variance = finite.map(|it| (it - mean).powi(2)).sum::<f64>() / count;
    [nans, lowest, negative, zero, positive, highest, least, greatest, mean, variance]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_counts_each_class_and_describes_the_finite() {
        let values = [f32::NAN, f32::NEG_INFINITY, -2.0, -0.0, 1.0, 5.0, f32::INFINITY, f32::NAN];
        let tensor = Tensor::from_slice([2, 4], &values).unwrap();
        let expected = [1., 8., 2., 1., 1., 1., 2., 1., -2., 5., 1., 6.5, 1., 2., 2., 4.];
        assert_eq!(numeric_summary(&tensor).unwrap().as_slice::<f64>().unwrap(), expected);
        assert_eq!(nan_count(&tensor).as_slice::<i64>().unwrap(), [2]);
        assert_eq!(NonFinite::of(&tensor), Some(NonFinite { nans: 2, infinities: 2, first: 0 }));
    }

    #[test]
    fn either_part_of_a_complex_number_counts() {
        let values = [(1.0, 2.0), (0.0, f32::INFINITY), (f32::INFINITY, f32::NAN)];
        let tensor = vector(&values.map(|(re, im)| Complex::new(re, im))).unwrap();
        assert_eq!(NonFinite::of(&tensor), Some(NonFinite { nans: 1, infinities: 1, first: 1 }));
        assert_eq!(NonFinite::of(&Tensor::scalar(i32::MAX)), None);
    }
}
