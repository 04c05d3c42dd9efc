//! The signatures of ops that the program adds.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DType;

use super::signature::{Arg, Op, op};

/// They last as long as the process.
static ADDED: RwLock<BTreeMap<&str, &Op>> = RwLock::new(BTreeMap::new());

/// The dtype of an input or an output of an op that a program registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Type {
    /// Always this one.
    Is(DType),
    /// The one in the attribute with this name, such as `T`.
    Attr(&'static str),
}

/// Lets graphs use an op.
pub fn register(name: &str, inputs: &[Type], outputs: &[Type]) -> Result<()> {
    let is_word = name.starts_with(|it: char| it.is_ascii_uppercase())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    ensure!(is_word, InvalidArgument, "an op's name is a word with a capital, unlike '{name}'");
    let mut added = ADDED.write().unwrap_or_else(PoisonError::into_inner);
    let is_new = !super::OPS.contains_key(name) && !added.contains_key(name);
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

pub fn find(name: &str) -> Option<&'static Op> {
    ADDED.read().unwrap_or_else(PoisonError::into_inner).get(name).copied()
}
