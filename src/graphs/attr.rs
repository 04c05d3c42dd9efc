//! The values of nodes' attributes.

use tensorlane_formats::proto::attr_value::{ListValue, Value};
use tensorlane_formats::proto::tensor_shape_proto::Dim;
use tensorlane_formats::proto::{NameAttrList, TensorShapeProto, tensor_to_proto};

use crate::{DType, Tensor};

/// The value of an attribute, for [`Node::attr`](crate::Node::attr).
///
/// An `i64`, `f32`, `bool`, `&str` or [`DType`] converts into one, and so do arrays and slices of
/// those, and a reference to a [`Tensor`].
#[derive(Clone, Debug)]
pub struct Attr(pub(crate) Value);

fn shape(dims: &[i64]) -> TensorShapeProto {
    let dim = dims.iter().map(|&size| Dim { size, name: String::new() }).collect();
    TensorShapeProto { dim, unknown_rank: false }
}

impl Attr {
    /// A shape, in which -1 is a dimension of any size.
    pub fn shape(dims: &[i64]) -> Self {
        Self(Value::Shape(shape(dims)))
    }

    /// A list of shapes.
    pub fn shapes(shapes: &[&[i64]]) -> Self {
        let shape = shapes.iter().copied().map(shape).collect();
        Self(Value::List(ListValue { shape, ..Default::default() }.into()))
    }

    /// One of the graph's functions.
    pub fn function(name: &str) -> Self {
        Self(Value::Func(NameAttrList { name: name.into(), ..Default::default() }))
    }
}

impl From<&Tensor> for Attr {
    fn from(tensor: &Tensor) -> Self {
        Self(Value::Tensor(tensor_to_proto(tensor).into()))
    }
}

macro_rules! conversions {
    ($($type:ty => $variant:ident, $list:ident, $convert:expr;)+) => {$(
        impl From<$type> for Attr {
            fn from(value: $type) -> Self {
                Self(Value::$variant($convert(value)))
            }
        }

        impl From<&[$type]> for Attr {
            fn from(values: &[$type]) -> Self {
                let $list = values.iter().copied().map($convert).collect();
                Self(Value::List(ListValue { $list, ..Default::default() }.into()))
            }
        }

        impl<const N: usize> From<[$type; N]> for Attr {
            fn from(values: [$type; N]) -> Self {
                values[..].into()
            }
        }
    )+};
}

conversions! {
    i64 => I, i, i64::from;
    f32 => F, f, f32::from;
    bool => B, b, bool::from;
    &str => S, s, Vec::from;
    DType => Type, r#type, |dtype| dtype as i32;
}
