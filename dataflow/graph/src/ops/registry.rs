//! The op registry: the signatures of the built-in ops, and of those that the program adds.

use std::collections::BTreeMap;
use std::sync::{LazyLock, PoisonError, RwLock};

use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DType;

use super::signature::{Arg, Op, op};
use super::{array, files, math, nn, runtime, training};

const FAMILIES: [&[Op]; 6] =
    [array::OPS, files::OPS, math::OPS, nn::OPS, runtime::OPS, training::OPS];

static OPS: LazyLock<BTreeMap<&str, &Op>> =
    LazyLock::new(|| FAMILIES.into_iter().flatten().map(|op| (op.name, op)).collect());

/// The ops that the program has registered. They are never removed.
static ADDED: RwLock<BTreeMap<&str, &Op>> = RwLock::new(BTreeMap::new());

/// The dtype of an input or an output of an op that a program registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Type {
    /// A fixed dtype.
    Is(DType),
    /// The dtype in the attribute with this name, such as `T`.
    Attr(&'static str),
}

/// Registers an op's signature, so that graphs can use it.
pub fn register(name: &str, inputs: &[Type], outputs: &[Type]) -> Result<()> {
    let is_word = name.starts_with(|it: char| it.is_ascii_uppercase())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    ensure!(is_word, InvalidArgument, "an op's name is a word with a capital, unlike '{name}'");
    let mut added = ADDED.write().unwrap_or_else(PoisonError::into_inner);
    let is_new = !OPS.contains_key(name) && !added.contains_key(name);
    ensure!(is_new, AlreadyExists, "there is already an op {name}");
    let arg = |port: &Type| match *port {
        Type::Is(dtype) => Arg::Fixed(dtype),
        Type::Attr(attr) => Arg::Typed(attr),
    };
    let name = String::leak(name.into());
    let args = |all: &[Type]| Vec::from_iter(all.iter().map(arg));
    added.insert(name, Box::leak(Box::new(op(name, args(inputs).leak(), args(outputs).leak()))));
    Ok(())
}

/// The names of the ops that a user's graph may run, in order.
pub fn supported() -> impl Iterator<Item = &'static str> {
    OPS.keys().copied().filter(|name| is_public(name))
}

/// The names of the ops whose outputs follow from their inputs and attributes alone.
pub fn pure() -> impl Iterator<Item = &'static str> {
    let draws = |op: &str| ["Random", "Normal", "Multinomial"].iter().any(|it| op.contains(it));
    let ops = [array::OPS, math::OPS, nn::OPS].into_iter().flatten();
    ops.map(|op| op.name).filter(move |op| !draws(op))
}

/// False for the ops that only planning may add. As in TensorFlow, their names start with `_`.
pub(crate) fn is_public(op: &str) -> bool {
    !op.starts_with('_')
}

pub(crate) fn find(name: &str) -> Option<&'static Op> {
    let added = || ADDED.read().unwrap_or_else(PoisonError::into_inner).get(name).copied();
    OPS.get(name).copied().or_else(added)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_op_is_listed_twice() {
        assert_eq!(OPS.len(), FAMILIES.into_iter().flatten().count());
    }
}
