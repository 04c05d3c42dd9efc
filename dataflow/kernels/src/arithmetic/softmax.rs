//! Softmax over the last axis, and the losses made from it.

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor, raw};

use super::cast::in_single_precision;
use super::reduce::fold;
use crate::args::Ints;
use crate::kernel::{Built, per_element, single};
use crate::layers::float::{Float, by_float};
use crate::layers::{filled, layer};
use crate::number::{Number, Real};
use crate::walk::{broadcast_cost, common_shape};

pub fn softmax(node: &Node) -> Built {
    let run = by_float!(node, rows)?;
    let log = node.op == "LogSoftmax";
    single(per_element(4), move |x, memory| {
        in_single_precision([&x[0]], memory, |[logits]| run(logits, log, memory))
    })
}

pub fn cross_entropy(node: &Node) -> Built {
    layer(node, |x| broadcast_cost(x).saturating_mul(5), by_float!(node, dense)?)
}

pub fn sparse_cross_entropy(node: &Node) -> Built {
    layer(node, per_element(4), by_float!(node, sparse)?)
}

/// Writes the softmax of one row. Returns the largest logit, and the log-sum-exp of the logits
/// after subtracting it. The subtraction prevents overflow.
fn row<T: Float>(logits: &[T], out: &mut [T]) -> (T, T) {
    let greatest = fold(logits, T::LOWEST, Real::greater);
    out.iter_mut().zip(logits).for_each(|(out, &logit)| *out = (logit - greatest).exp());
    let sum = fold(out, 0.0f64, Number::add);
    let scale = T::of(sum.recip());
    out.iter_mut().for_each(|out| *out = *out * scale);
    (greatest, T::of(sum.ln()))
}

fn rows<T: Float>(input: &Tensor, log: bool, memory: &dyn Allocator) -> Result<Tensor> {
    let scalar = || error!(InvalidArgument, "the logits must not be a scalar");
    let &classes = input.shape().last().ok_or_else(scalar)?;
    let logits = input.as_slice::<T>()?;
    filled(memory, input.shape(), |out| {
        for (logits, out) in logits.chunks_exact(classes).zip(out.chunks_exact_mut(classes)) {
            let (greatest, total) = row(logits, out);
            if log {
                out.iter_mut().zip(logits).for_each(|(out, &it)| *out = it - greatest - total);
            }
        }
        Ok(())
    })
}

fn dense<T: Float>(inputs: &[Tensor], memory: &dyn Allocator) -> Result<[Tensor; 2]> {
    let [batch, classes] = *common_shape(inputs)? else {
        bail!(InvalidArgument, "logits and labels must make a matrix, but are {inputs:?}");
    };
    let mut losses = raw::scratch::<T>(memory, &[batch])?;
    losses.as_mut_slice().fill(T::of(0.0));
    let gradient = filled(memory, &[batch, classes], |out| {
        let mut rows = [Vec::new(), Vec::new()];
        let outputs = out.chunks_exact_mut(classes).zip(losses.as_mut_slice());
        for (at, (out, loss)) in outputs.enumerate() {
            for (row, input) in rows.iter_mut().zip(inputs) {
                let values = input.as_slice::<T>()?;
                let len = *input.shape().last().unwrap_or(&1);
                row.clear();
                row.extend_from_slice(&values[at * len % values.len()..][..len]);
                row.resize(classes, row[0]);
            }
            let [logits, labels] = &rows;
            let (greatest, total) = row(logits, out);
            let mut sum = 0.0;
            for ((out, &logit), &label) in out.iter_mut().zip(logits).zip(labels) {
                sum += (label * (total - (logit - greatest))).cast::<f64>();
                *out = *out - label;
            }
            *loss = T::of(sum);
        }
        Ok(())
    })?;
    Ok([losses.freeze(), gradient])
}

fn sparse<T: Float>(inputs: &[Tensor], memory: &dyn Allocator) -> Result<[Tensor; 2]> {
    let (batch, classes) = match (inputs[0].shape(), inputs[1].shape()) {
        (&[batch, classes @ (1..)], &[labels]) if labels == batch => (batch, classes),
        _ => bail!(
            InvalidArgument,
            "expected a matrix of logits with a class or more, and a label for each row, but got \
             {inputs:?}"
        ),
    };
    let logits = inputs[0].as_slice::<T>()?;
    let labels = Ints::of(&inputs[1], "the labels")?;
    let mut losses = raw::scratch::<T>(memory, &[batch])?;
    let gradient = filled(memory, &[batch, classes], |out| {
        let rows = logits.chunks_exact(classes).zip(out.chunks_exact_mut(classes));
        for (at, ((logits, out), loss)) in rows.zip(losses.as_mut_slice()).enumerate() {
            let label = labels.get(at);
            let class = label as usize;
            ensure!(
                class < classes,
                InvalidArgument,
                "label {label}, at position {at}, is outside the valid range of [0, {classes})"
            );
            let (greatest, total) = row(logits, out);
            *loss = total - (logits[class] - greatest);
            out[class] = out[class] - T::of(1.0);
        }
        Ok(())
    })?;
    Ok([losses.freeze(), gradient])
}
