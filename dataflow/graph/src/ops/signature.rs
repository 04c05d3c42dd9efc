//! The types in which the tables of op signatures are written.

use tensorlane_base::{Result, ensure};
pub use tensorlane_tensor::DType::{self, Bool, F32, I32, I64};

pub use self::Arg::*;
use crate::attrs::{Attrs, TypeCode};

pub struct Op {
    pub name: &'static str,
    pub inputs: &'static [Arg],
    pub outputs: &'static [Arg],
}

pub const fn op(name: &'static str, inputs: &'static [Arg], outputs: &'static [Arg]) -> Op {
    Op { name, inputs, outputs }
}

/// Some consecutive inputs or outputs: one argument of TensorFlow's op.
#[derive(Clone, Copy)]
pub enum Arg {
    /// One tensor of this dtype.
    Fixed(DType),
    /// One tensor, whose dtype is in this attribute.
    Typed(&'static str),
    /// One tensor, whose dtype is in this attribute, with a default.
    TypedOr(&'static str, DType),
    /// A list of tensors of dtype `T`, whose length is in this attribute.
    List(&'static str),
    /// A list whose length is in this attribute, with each element as described.
    ListOf(&'static str, &'static Arg),
    /// As `ListOf`, but the list may be empty and the attribute absent.
    Optional(&'static str, &'static Arg),
    /// One tensor for each dtype in this list attribute.
    Types(&'static str),
    /// A reference variable that holds the described tensor.
    Ref(&'static Arg),
    /// A handle to a variable, a queue or other state.
    Resource,
    /// A `TensorList` or an `Optional`.
    Variant,
    /// One tensor of any dtype, or of dtype `T` if the node has that attribute.
    Any,
    /// An output with its name, by which a function's nodes refer to it. Only an op with several
    /// output arguments needs these.
    Named(&'static str, &'static Arg),
}

pub const T: Arg = Typed("T");
pub const DTYPE: Arg = Typed("dtype");
pub const TIDX: Arg = TypedOr("Tidx", I32);
pub const INDEX: Arg = Typed("Index");
pub const STRING: Arg = Fixed(DType::String);

/// Consecutive inputs or outputs of one node that have one dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TypeRun {
    pub count: usize,
    pub dtype: Option<TypeCode>,
    pub is_ref: bool,
}

impl Arg {
    pub fn resolve(self, attrs: &Attrs, runs: &mut Vec<TypeRun>) -> Result<()> {
        let one = |dtype| TypeRun { count: 1, dtype, is_ref: false };
        let first = runs.len();
        match self {
            Fixed(dtype) => runs.push(one(Some(dtype.into()))),
            Typed(name) => runs.push(one(Some(attrs.get(name)?))),
            TypedOr(name, default) => runs.push(one(Some(attrs.get_or(name, default.into())?))),
            List(name) => ListOf(name, &T).resolve(attrs, runs)?,
            ListOf(name, each) => {
                let count = attrs.get(name)?;
                ensure!(count > 0, InvalidArgument, "attribute '{name}' must be at least 1");
                each.resolve(attrs, runs)?;
                runs[first].count = count;
            }
            Optional(name, _) if attrs.get_or(name, 0usize)? == 0 => {}
            Optional(name, each) => ListOf(name, each).resolve(attrs, runs)?,
            Types(name) => {
                runs.extend(attrs.get_or(name, Vec::new())?.into_iter().map(Some).map(one));
            }
            Ref(held) => {
                held.resolve(attrs, runs)?;
                runs[first].is_ref = true;
            }
            Resource => runs.push(one(Some(TypeCode::RESOURCE))),
            Variant => runs.push(one(Some(TypeCode::VARIANT))),
            Any => runs.push(one(attrs.find("T")?)),
            Named(_, arg) => arg.resolve(attrs, runs)?,
        }
        Ok(())
    }
}
