//! What each feed must look like.

use tensorlane_base::{Context, Result, bail, ensure, error};
use tensorlane_tensor::{Allocator, DType, Element, Tensor, raw};

use super::request::Request;
use crate::{Graph, NodeId, Output, PartialShape};

/// A tensor that the client supplies in each step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Feed {
    /// The node's name, with `:slot` unless that is 0.
    pub name: String,
    /// Its dtype, unless its op is unknown and no node in the plan reads it.
    pub dtype: Option<DType>,
    /// The shapes allowed. Only a placeholder limits them.
    pub shape: PartialShape,
}

impl Feed {
    /// Checks `tensor`, and returns it in the dtype that the graph wants.
    ///
    /// NumPy makes float64 and int64 unless told otherwise, so these are narrowed to float32 and
    /// int32. An integer that does not fit is an error.
    pub fn accept(&self, tensor: Tensor, memory: &dyn Allocator) -> Result<Tensor> {
        let Self { name, dtype, shape } = self;
        let dtype = dtype.unwrap_or(tensor.dtype());
        let fits = shape.admits(tensor.shape());
        let narrowed = match (tensor.dtype(), dtype) {
            (got, want) if fits && got == want => return Ok(tensor),
            (DType::F64, DType::F32) if fits => narrow(&tensor, memory, |x: f64| Ok(x as f32)),
            (DType::I64, DType::I32) if fits => narrow(&tensor, memory, |x: i64| {
                i32::try_from(x).map_err(|_| error!(InvalidArgument, "{x} does not fit"))
            }),
            (_, want) => {
                let what = if fits { "dtype" } else { "shape" };
                bail!(
                    InvalidArgument,
                    "wrong {what}: '{name}' takes {want}{shape}, but was fed {tensor:?}"
                )
            }
        };
        narrowed.context(|| format!("'{name}' takes {dtype}, but was fed {tensor:?}"))
    }
}

fn narrow<A: Element, B: Element>(
    tensor: &Tensor,
    memory: &dyn Allocator,
    convert: impl Fn(A) -> Result<B>,
) -> Result<Tensor> {
    let mut narrowed = raw::scratch(memory, tensor.shape())?;
    for (to, &from) in narrowed.as_mut_slice().iter_mut().zip(tensor.as_slice()?) {
        *to = convert(from)?;
    }
    Ok(narrowed.freeze())
}

/// Describes the request's feeds, given the graph before it was lowered and the nodes that will run.
pub fn describe(graph: &Graph, request: &Request<'_>, order: &[NodeId]) -> Result<Vec<Feed>> {
    let declared = |&Output { node, slot }: &Output| {
        let node = &graph.nodes()[node];
        let dtype = node.output_code(slot).map(|_| node.output_dtype(slot)).transpose();
        let shape = if node.is_placeholder() { node.attrs.find("shape") } else { Ok(None) };
        Ok(Feed {
            name: if slot == 0 { node.name.clone() } else { format!("{}:{slot}", node.name) },
            dtype: dtype.context(|| node)?,
            shape: shape.context(|| node)?.unwrap_or_default(),
        })
    };
    let mut feeds = request.feeds.iter().map(declared).collect::<Result<Vec<_>>>()?;

    // The output of an unknown op can be fed too. Its dtype is then inferred from its consumers.
    for node in order.iter().map(|&id| &request.graph.nodes()[id]) {
        for (index, &input) in node.inputs.iter().enumerate() {
            let Some(feed) = request.feed_of(input) else { continue };
            let Feed { name, dtype, .. } = &mut feeds[feed];
            let want = node.input_dtype(index)?;
            let got = *dtype.get_or_insert(want);
            ensure!(
                got == want,
                InvalidArgument,
                "{node} reads '{name}' as {want}, another as {got}"
            );
        }
    }
    Ok(feeds)
}
