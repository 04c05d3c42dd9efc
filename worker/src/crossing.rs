//! Edges between partitions, and how each kind of value is encoded as a tensor to cross one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorlane_base::{Rank, Result, Wait, ensure, error};
use tensorlane_graph::{Node, PartialShape, TypeCode, ops};
use tensorlane_rendezvous_rdma::{Endpoint, Key};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

use crate::protocol::{self, ArgumentTransfer, MASTER, as_bytes};
use crate::value::{List, MAX_NESTING, Optional, Value};

/// One end of an edge between partitions.
pub struct CrossEdge {
    pub peer: Rank,
    pub edge: usize,
    pub name: String,
    /// Whether this end is on a GPU.
    pub is_on_gpu: bool,
    /// `None` on a control edge.
    code: Option<TypeCode>,
}

/// One node of a serialized list or optional. The nodes are written in preorder.
#[derive(Serialize, Deserialize)]
pub enum Part<'a> {
    Unset,
    Tensor(i32, Vec<usize>, #[serde(serialize_with = "as_bytes")] &'a [u8]),
    List { dtype: i32, shape: Option<Vec<Option<usize>>>, max_len: usize, len: usize },
    Optional(Option<usize>),
}

fn empty(dtype: DType) -> Result<Tensor> {
    raw::from_parts(dtype, Shape::new(&[0])?, Default::default())
}

impl CrossEdge {
    pub fn of(node: &Node) -> Result<Self> {
        let peer = node.attrs.get("peer")?;
        let edge = node.attrs.get("edge")?;
        Ok(Self {
            peer,
            edge,
            name: format!("{edge}"),
            is_on_gpu: node.device.is_gpu(),
            code: node.attrs.find("T")?,
        })
    }

    /// The edge on which an `_Arg` node receives an argument from another rank. Each eager call
    /// names that rank.
    pub fn of_argument(node: &Node) -> Result<Self> {
        let edge = node.attrs.get_or(ops::OVERALL, 0)?;
        let code = node.attrs.find("T")?;
        let name = ArgumentTransfer::name(edge).into();
        let is_on_gpu = node.device.is_gpu();
        Ok(Self { peer: MASTER, edge, name, is_on_gpu, code })
    }

    /// A dead value travels as a tensor of a dtype that the edge does not carry.
    #[inline]
    fn dead_dtype(&self) -> DType {
        if self.code == Some(DType::Bool.into()) { DType::U8 } else { DType::Bool }
    }

    /// Sends `value`, which is `None` for a live control edge.
    #[inline]
    pub fn send(&self, endpoint: &Endpoint, key: Key<'_>, value: Option<Value>) -> Result<()> {
        let value = match value {
            None => empty(DType::U8)?.into(),
            Some(Value::Dead) => empty(self.dead_dtype())?.into(),
            Some(value) => value,
        };
        send_value(endpoint, key, value)
    }

    #[inline]
    pub fn unpack(&self, tensor: Tensor, memory: &dyn Allocator) -> Result<Value> {
        if tensor.dtype() == self.dead_dtype() {
            return Ok(Value::Dead);
        }
        if self.code != Some(TypeCode::VARIANT) {
            return Ok(tensor.into());
        }
        unpack_variant(&tensor, memory)
    }
}

pub fn unpack_variant(tensor: &Tensor, memory: &dyn Allocator) -> Result<Value> {
    let parts = postcard::from_bytes::<Vec<_>>(tensor.as_slice()?).map_err(|_| malformed())?;
    build(&mut parts.into_iter(), 0, memory)
}

/// Sends a value that is not dead.
#[inline]
pub fn send_value(endpoint: &Endpoint, key: Key<'_>, value: Value) -> Result<()> {
    match value.read()? {
        Value::Gpu(tensor) => endpoint.send(key, &tensor, Wait::FOREVER),
        value @ (Value::List(_) | Value::Optional(_)) => {
            let mut parts = Vec::new();
            flatten(&value, &mut parts)?;
            protocol::send(endpoint, key, &parts)
        }
        value => endpoint.send(key, &value.tensor()?, Wait::FOREVER),
    }
}

fn malformed() -> tensorlane_base::Error {
    error!(Internal, "a list or an optional arrived malformed")
}

pub fn flatten<'a>(value: &'a Value, parts: &mut Vec<Part<'a>>) -> Result<()> {
    let (part, inner) = match value {
        Value::Dead => (Part::Unset, &[][..]),
        Value::Tensor(it) => {
            (Part::Tensor(it.dtype() as i32, it.shape().into(), raw::buffer(it)), &[][..])
        }
        Value::List(list) => {
            let shape = list.shape.dims().map(Vec::from);
            let len = list.items.len();
            (Part::List { dtype: list.dtype.0, shape, max_len: list.max_len, len }, &list.items[..])
        }
        Value::Optional(it) => {
            (Part::Optional(it.held.as_ref().map(Vec::len)), it.held.as_deref().unwrap_or_default())
        }
        _ => return Err(error!(InvalidArgument, "a handle cannot go to another device")),
    };
    parts.push(part);
    inner.iter().try_for_each(|it| flatten(it, parts))
}

fn build(
    parts: &mut std::vec::IntoIter<Part<'_>>,
    depth: usize,
    memory: &dyn Allocator,
) -> Result<Value> {
    ensure!(depth <= MAX_NESTING, Internal, "a list arrived nested too deep");
    let part = parts.next().ok_or_else(malformed)?;
    let mut inner =
        |len| (0..len).map(|_| build(parts, depth + 1, memory)).collect::<Result<Vec<_>>>();
    Ok(match part {
        Part::Unset => Value::Dead,
        Part::Tensor(code, dims, bytes) => {
            let dtype = DType::from_code(code).ok_or_else(malformed)?;
            let copy = BufferMut::copy_of(memory, bytes)?;
            raw::from_parts(dtype, Shape::new(&dims)?, copy.freeze())?.into()
        }
        Part::List { dtype, shape, max_len, len } => {
            let mut list = List::new(
                TypeCode(dtype),
                shape.map_or_else(PartialShape::default, PartialShape::from_iter),
            );
            list.max_len = list.max_len.min(max_len);
            inner(len)?.into_iter().try_for_each(|item| list.push(item))?;
            Value::List(Arc::new(list))
        }
        Part::Optional(len) => Optional::of(len.map(inner).transpose()?)?,
    })
}
