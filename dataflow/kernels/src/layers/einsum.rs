//! Einstein sums of one or two operands. Two are arranged as batches of matrices and multiplied.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;
use tensorlane_tensor::{Allocator, Shape, Tensor};

use super::layer;
use crate::args::PerDim;
use crate::arithmetic::matmul::{self, Batches, MatMulAttrs, Multiply};
use crate::kernel::{Built, bytes, per_element, produce};
use crate::number::{Number, by_dtype};
use crate::walk::{Axis, Walk, row_major};

/// A label is a letter's ASCII code or, for an ellipsis axis, this plus its position from the
/// ellipsis's end.
const ELLIPSIS: u8 = 128;

type Labels = PerDim<u8>;
/// Adds one strided array to another, along a walk.
type Add = fn(Walk<2>, &[u8], &mut [u8]);

/// The labels before an ellipsis and, if there is one, after it.
struct Term(Labels, Option<Labels>);

impl Term {
    fn parse(text: &str) -> Result<Self> {
        let letters = |part: &str| {
            let valid = part.len() <= Shape::MAX_DIMS && part.is_ascii() && !part.contains('.');
            ensure!(valid, InvalidArgument, "{text:?} is not labels with at most one ellipsis");
            Ok(part.bytes().collect())
        };
        Ok(match text.split_once("...") {
            Some((before, after)) => Self(letters(before)?, Some(letters(after)?)),
            None => Self(letters(text)?, None),
        })
    }

    /// The labels when the ellipsis stands for `hidden` axes.
    fn labels(&self, hidden: usize) -> Labels {
        let hidden = (0..hidden as u8).rev().map(|place| ELLIPSIS + place);
        self.0.iter().copied().chain(hidden).chain(self.1.iter().flatten().copied()).collect()
    }
}

struct Equation {
    inputs: Vec<Term>,
    output: Term,
}

/// An equation with its operands' shapes filled in.
struct Sum {
    inputs: Vec<Labels>,
    output: Labels,
    lens: [Option<usize>; 256],
}

pub fn einsum(node: &Node) -> Built {
    let text: &str = node.attrs.get("equation")?;
    let equation = match text.split_once("->") {
        Some((inputs, output)) if node.inputs.len() <= 2 && !output.contains([',', '>']) => {
            let inputs = inputs.splitn(3, ',').map(Term::parse).collect::<Result<_>>()?;
            std::sync::Arc::new(Equation { inputs, output: Term::parse(output)? })
        }
        _ => bail!(InvalidArgument, "{text:?} must have one or two operands and one '->'"),
    };
    let dtype = compute_dtype(node.output_dtype(0)?);
    let add = by_dtype!(dtype, int | float | complex, T => add::<T> as Add)?;
    let multiply = matmul::multiplier(dtype)?;
    let estimated = equation.clone();
    let cost = move |x: &[Tensor]| {
        let Ok(sum) = estimated.bind(x) else { return 0 };
        let terms = sum.lens.into_iter().flatten().fold(1, usize::saturating_mul);
        (terms as u64 / 40 + per_element(1)(x)).saturating_add(sum.count(&sum.output) as u64)
    };
    layer(node, cost, move |x, memory| Ok([equation.bind(x)?.run(x, add, multiply, memory)?]))
}

impl Equation {
    fn bind(&self, operands: &[Tensor]) -> Result<Sum> {
        let count = self.inputs.len();
        ensure!(count == operands.len(), InvalidArgument, "expected {count} of {operands:?}");
        let mut inputs = Vec::new();
        let mut lens = [None; 256];
        let mut most = 0;
        for (term, operand) in self.inputs.iter().zip(operands) {
            let named = term.labels(0).len();
            let hidden = match operand.shape().len().checked_sub(named) {
                Some(hidden) if hidden == 0 || term.1.is_some() => hidden,
                _ => bail!(InvalidArgument, "the equation labels {named} axes of {operand:?}"),
            };
            most = most.max(hidden);
            let labels = term.labels(hidden);
            for (&label, &len) in labels.iter().zip(operand.shape()) {
                let known = &mut lens[usize::from(label)];
                match (*known, len, label >= ELLIPSIS) {
                    (None, ..) | (Some(1), _, true) => *known = Some(len),
                    (_, 1, true) => {}
                    (Some(known), ..) => ensure!(
                        known == len,
                        InvalidArgument,
                        "one label stands for axes of {known} and {len} in {operands:?}"
                    ),
                }
            }
            inputs.push(labels);
        }
        let kept = most == 0 || self.output.1.is_some();
        ensure!(kept, InvalidArgument, "the result needs an ellipsis for {most} axes");
        let output = self.output.labels(most);
        let known = output.iter().all(|&label| lens[usize::from(label)].is_some());
        ensure!(known, InvalidArgument, "the result has a label that no operand has");
        Ok(Sum { inputs, output, lens })
    }
}

impl Sum {
    fn dims(&self, labels: &[u8]) -> PerDim<usize> {
        labels.iter().map(|&label| self.lens[usize::from(label)].unwrap_or(1)).collect()
    }

    fn count(&self, labels: &[u8]) -> usize {
        self.dims(labels).into_iter().fold(1, usize::saturating_mul)
    }

    fn run(
        &self,
        x: &[Tensor],
        add: Add,
        multiply: Multiply,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let arrange = |x: &Tensor, from: &[u8], to: &[u8]| self.arrange(x, from, to, add, memory);
        let [left, right] = &self.inputs[..] else {
            return arrange(&x[0], &self.inputs[0], &self.output);
        };
        // The labels whose presence in the left operand, right operand and result matches `within`.
        let those = |within: [bool; 3]| {
            let all = distinct([&self.output, left, right].into_iter().flatten());
            let fits =
                |label: &u8| [left, right, &self.output].map(|it| it.contains(label)) == within;
            all.into_iter().filter(fits).collect::<Labels>()
        };
        let batch = those([true; 3]);
        let summed = those([true, true, false]);
        let rows = those([true, false, true]);
        let columns = those([false, true, true]);
        let matrices = |x: &Tensor, from: &[u8], parts: [&[u8]; 3]| {
            arrange(x, from, &parts.concat())?.reshape(parts.map(|labels| self.count(labels)))
        };
        let a = matrices(&x[0], left, [&batch, &rows, &summed])?;
        let b = matrices(&x[1], right, [&batch, &summed, &columns])?;
        let form = MatMulAttrs { transposed: [false; 2], batches: Batches::Equal };
        let labels = [&batch[..], &rows, &columns].concat();
        let product = form.run(multiply, &a, &b, memory)?.reshape(self.dims(&labels))?;
        arrange(&product, &labels, &self.output)
    }

    /// Rearranges `input` from the labels `from` to `to`. Dropped labels are summed over, and a
    /// repeated label means a diagonal.
    fn arrange(
        &self,
        input: &Tensor,
        from: &[u8],
        to: &[u8],
        add: Add,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let dims = self.dims(to);
        let labels = distinct(from);
        if from == to && labels.len() == from.len() && *dims == *input.shape() {
            return Ok(input.clone());
        }
        produce(memory, input.dtype(), &dims, |out| {
            out.fill(0);
            if !input.is_empty() {
                let strides = |own: &[u8], dims: &[usize]| -> PerDim<isize> {
                    let axes = || own.iter().zip(dims).zip(row_major(dims));
                    let along =
                        |label| axes().filter(move |&((it, &len), _)| it == label && len > 1);
                    labels
                        .iter()
                        .map(|label| along(label).map(|(_, stride)| stride).sum())
                        .collect()
                };
                let strides = [strides(from, input.shape()), strides(to, &dims)];
                add(Walk::new(&self.dims(&labels), [&strides[0], &strides[1]]), bytes(input), out);
            }
            Ok(())
        })
    }
}

fn distinct<'a>(labels: impl IntoIterator<Item = &'a u8>) -> Labels {
    let mut seen = [false; 256];
    let first = |&label: &u8| !std::mem::replace(&mut seen[usize::from(label)], true);
    labels.into_iter().copied().filter(first).collect()
}

fn add<T: Number>(mut walk: Walk<2>, from: &[u8], to: &mut [u8]) {
    let from = cast_slice::<u8, T>(from);
    let to = cast_slice_mut::<u8, T>(to);
    let Axis { len, strides } = walk.pop();
    let [read, write] = strides.map(|stride| stride as usize);
    for [source, target] in walk.offsets([0, 0]) {
        for at in 0..len {
            let sum = &mut to[target + at * write];
            *sum = sum.add(from[source + at * read]);
        }
    }
}
