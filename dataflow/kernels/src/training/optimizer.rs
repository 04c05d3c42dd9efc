//! One step of an optimizer, on a whole variable or on the rows that indices pick.

use smallvec::SmallVec;
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor};

use super::rules::{self, Step};
use super::{dtype, rows, updating};
use crate::args::product;
use crate::kernel::{Built, Writable, bytes, width};
use crate::number::by_dtype;

type Rule = fn(Step);

/// The order of an op's inputs. The variables come first. After them, every input but the gradient
/// and its indices is a scalar.
#[derive(Clone, Copy)]
struct Optimizer {
    rule: Rule,
    variables: usize,
    /// The gradient's input index. If `sparse`, the indices follow it.
    gradient: usize,
    sparse: bool,
    option: bool,
}

macro_rules! optimizers {
    ($($name:ident: $variables:literal variables, $before:literal scalars, $option:expr;)+) => {$(
        pub fn $name(node: &Node) -> Built {
            let rule = by_dtype!(dtype(node)?, half | float | complex, T => rules::$name::<T> as Rule);
            kernel(node, rule?, $variables, $before, $option)
        }
    )+};
}

const NESTEROV: Option<(&str, bool)> = Some(("use_nesterov", false));
const UPDATE_SLOTS: Option<(&str, bool)> = Some(("update_slots", true));

// The scalars counted are those before the gradient.
optimizers! {
    gradient_descent: 1 variables, 1 scalars, None;
    momentum: 2 variables, 1 scalars, NESTEROV;
    keras_momentum: 2 variables, 1 scalars, NESTEROV;
    adam: 3 variables, 6 scalars, NESTEROV;
    adagrad: 2 variables, 1 scalars, UPDATE_SLOTS;
    adagrad_v2: 2 variables, 2 scalars, UPDATE_SLOTS;
    rms_prop: 3 variables, 4 scalars, None;
    centered_rms_prop: 4 variables, 4 scalars, None;
    adadelta: 3 variables, 3 scalars, None;
}

pub fn ftrl(node: &Node) -> Built {
    let rule = by_dtype!(dtype(node)?, half | float, T => rules::ftrl::<T> as Rule);
    kernel(node, rule?, 3, 0, Some(("multiply_linear_by_lr", false)))
}

fn kernel(
    node: &Node,
    rule: Rule,
    variables: usize,
    before: usize,
    option: Option<(&str, bool)>,
) -> Built {
    let option = option.map_or(Ok(false), |(name, default)| node.attrs.get_or(name, default))?;
    let gradient = variables + before;
    let sparse = node.op.contains("Sparse");
    let optimizer = Optimizer { rule, variables, gradient, sparse, option };
    updating(
        move |x| (x[gradient].len() * variables) as u64 / 2,
        move |x, memory| optimizer.run(x, memory),
    )
}

impl Optimizer {
    fn run(&self, x: &mut [Tensor], memory: &dyn Allocator) -> Result<()> {
        let (variables, rest) = x.split_at_mut(self.variables);
        let (before, rest) = rest.split_at(self.gradient - self.variables);
        let (given, after) = rest.split_at(1 + usize::from(self.sparse));
        let gradient = &given[0];
        let indices = given.get(1);
        let first = &variables[0];

        let mut scalars = SmallVec::<[&[u8]; 6]>::new();
        for scalar in before.iter().chain(after) {
            ensure!(scalar.shape().is_empty(), InvalidArgument, "{scalar:?} must be a scalar");
            scalars.push(bytes(scalar));
        }
        let same = variables.iter().all(|it| it.shape() == first.shape());
        ensure!(same, InvalidArgument, "a variable and its slots differ in shape: {variables:?}");
        // A dense gradient is one row, which is the whole variable.
        let (rows, len) = match (indices, first.shape(), gradient.shape()) {
            (None, dims, given) if dims == given => (None, gradient.len()),
            (Some(indices), [count, row @ ..], [picked, given @ ..])
                if row == given && indices.shape() == [*picked] =>
            {
                (Some(rows(indices, *count)?), product(row))
            }
            _ => bail!(InvalidArgument, "{given:?} is no gradient of {first:?}"),
        };
        if gradient.is_empty() {
            return Ok(());
        }

        let len = len * width(gradient.dtype());
        let writable = variables.iter_mut().map(|variable| Writable::new(variable, memory));
        let mut variables = writable.collect::<Result<SmallVec<[_; 4]>>>()?;
        let rows = rows.into_iter().flatten().chain([0]);
        for (gradient, row) in bytes(gradient).chunks_exact(len).zip(rows) {
            let variables = variables.iter_mut().map(|it| &mut it[row * len..][..len]).collect();
            (self.rule)(Step { variables, scalars: &scalars, gradient, option: self.option });
        }
        Ok(())
    }
}
