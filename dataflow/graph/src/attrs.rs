//! A node's attributes, and typed access to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensorlane_base::{Context, Result, error};
use tensorlane_formats::proto::attr_value::{ListValue, Value};
use tensorlane_formats::proto::{self, AttrValue, NameAttrList, TensorProto};
use tensorlane_tensor::{Allocator, DType, Tensor};

use crate::PartialShape;

/// A node's attributes, including those that we do not use. Clones share them.
///
/// Exporters may strip an attribute that has its default value, so read those with
/// [`get_or`](Self::get_or). Errors name the attribute and leave naming the node to the caller.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attrs(Arc<[(String, Value)]>);

impl Attrs {
    pub(crate) fn from_def(def: BTreeMap<String, AttrValue>) -> Self {
        Self(def.into_iter().filter_map(|(name, attr)| Some((name, attr.value?))).collect())
    }

    pub(crate) fn from_values<'a>(values: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        let sorted: BTreeMap<_, _> = values.into_iter().collect();
        Self(sorted.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// A copy with one attribute added or replaced.
    pub(crate) fn with(&self, name: &str, value: Value) -> Self {
        Self::from_values(
            self.0.iter().map(|(name, it)| (&**name, it.clone())).chain([(name, value)]),
        )
    }

    pub(crate) fn to_def(&self) -> BTreeMap<String, AttrValue> {
        self.0
            .iter()
            .cloned()
            .map(|(name, value)| (name, AttrValue { value: Some(value) }))
            .collect()
    }

    /// Their names, in order.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.binary_search_by(|(key, _)| key.as_str().cmp(name)).is_ok()
    }

    /// Decodes the tensor in the attribute `name`. A few bytes can describe a huge constant, so
    /// this is left to the worker that runs the node.
    pub fn tensor(&self, name: &str, memory: &dyn Allocator) -> Result<Tensor> {
        proto::tensor_from_proto(self.get(name)?, memory).context(|| format!("attribute '{name}'"))
    }

    /// The attribute `name`, which must be there.
    pub fn get<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        self.find(name)?.ok_or_else(|| error!(InvalidArgument, "attribute '{name}' is missing"))
    }

    /// The attribute `name`, or `default` if it is not there.
    pub fn get_or<'a, T: FromAttr<'a>>(&'a self, name: &str, default: T) -> Result<T> {
        Ok(self.find(name)?.unwrap_or(default))
    }

    /// The attribute `name`, if it is there. One of another type is an error.
    pub fn find<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        let Ok(at) = self.0.binary_search_by(|(key, _)| key.as_str().cmp(name)) else {
            return Ok(None);
        };
        let wrong = || error!(InvalidArgument, "attribute '{name}' must be {}", T::EXPECTED);
        T::from_attr(&self.0[at].1).map(Some).ok_or_else(wrong)
    }
}

/// A type that an attribute can be read as.
pub trait FromAttr<'a>: Sized {
    #[doc(hidden)]
    const EXPECTED: &'static str;
    #[doc(hidden)]
    fn from_attr(attr: &'a Value) -> Option<Self>;
}

/// A number from TensorFlow's `DataType`, which may stand for a dtype that we do not support.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeCode(pub i32);

impl TypeCode {
    /// A handle to a variable, a queue or other state.
    pub const RESOURCE: Self = Self(20);
    /// A `TensorList` or an `Optional`.
    pub const VARIANT: Self = Self(21);

    /// Whether it is a resource or a variant, whose values are not tensors.
    pub fn is_opaque(self) -> bool {
        self == Self::RESOURCE || self == Self::VARIANT
    }
}

impl std::fmt::Display for TypeCode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&tensorlane_formats::proto::dtype_name(self.0))
    }
}

/// The value of an attribute that lists dtypes.
pub(crate) fn type_list(codes: impl Iterator<Item = i32>) -> Value {
    Value::List(Box::new(ListValue { r#type: codes.collect(), ..ListValue::default() }))
}

/// The value of an attribute that lists strings.
pub(crate) fn text_list(texts: impl IntoIterator<Item = impl ToString>) -> Value {
    let s = texts.into_iter().map(|it| it.to_string().into()).collect();
    Value::List(Box::new(ListValue { s, ..ListValue::default() }))
}

/// The attributes of a `Const` whose value is the scalar false.
pub(crate) fn flag_attrs() -> [(&'static str, Value); 2] {
    let dtype = DType::Bool as i32;
    let value = Box::new(TensorProto { dtype, ..TensorProto::default() });
    [("dtype", Value::Type(dtype)), ("value", Value::Tensor(value))]
}

#[doc(hidden)]
impl From<DType> for TypeCode {
    fn from(dtype: DType) -> Self {
        Self(dtype as i32)
    }
}

macro_rules! from_attr {
    ($($type:ty, $expected:literal, $pattern:pat => $value:expr;)+) => {$(
        impl<'a> FromAttr<'a> for $type {
            const EXPECTED: &'static str = $expected;
            fn from_attr(attr: &'a Value) -> Option<Self> {
                if let $pattern = attr { $value } else { None }
            }
        }
    )+};
}

from_attr! {
    bool, "true or false", Value::B(flag) => Some(*flag);
    i64, "an integer", Value::I(number) => Some(*number);
    usize, "a whole number", Value::I(number) => usize::try_from(*number).ok();
    f32, "a number", Value::F(number) => Some(*number);
    &'a [u8], "a string", Value::S(bytes) => Some(bytes);
    &'a NameAttrList, "a function", Value::Func(function) => Some(function);
    &'a [NameAttrList], "a list of functions", Value::List(list) => Some(&list.func);
    &'a [i64], "a list of integers", Value::List(list) => Some(&list.i);
    Vec<TypeCode>, "a list of dtypes", Value::List(list) =>
        Some(list.r#type.iter().copied().map(TypeCode).collect());
    Vec<DType>, "a list of supported dtypes", Value::List(list) =>
        list.r#type.iter().copied().map(DType::from_code).collect();
    Vec<PartialShape>, "a list of shapes", Value::List(list) =>
        Some(list.shape.iter().map(PartialShape::from).collect());
    &'a str, "a string", Value::S(bytes) => str::from_utf8(bytes).ok();
    TypeCode, "a dtype", Value::Type(code) => Some(TypeCode(*code));
    DType, "a supported dtype", Value::Type(code) => DType::from_code(*code);
    PartialShape, "a shape", Value::Shape(shape) => Some(shape.into());
    &'a TensorProto, "a tensor", Value::Tensor(tensor) => Some(tensor);
    Vec<&'a str>, "a list of strings", Value::List(list) =>
        list.s.iter().map(|bytes| str::from_utf8(bytes).ok()).collect();
}
