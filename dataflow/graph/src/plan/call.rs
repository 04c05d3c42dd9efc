//! Planning a function that is called while a step runs.

use tensorlane_base::Result;
use tensorlane_formats::proto::NameAttrList;
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::DeviceName;

use super::request::Request;
use super::{Partition, Signature, Target, lower, partition, prune};
use crate::function::{Function, codes};
use crate::{Attrs, Frames, Graph, Node, Output, ops};

/// A partition that runs one of `library`'s functions wholly on one device, from its `_Arg` nodes
/// to its `_Retval` nodes.
pub fn plan_call(library: &Graph, function: &NameAttrList) -> Result<Partition> {
    let function = Function::find(library, function)?;
    let mut graph = library.functions_alone();
    let mut add = |op: &str, attrs: Attrs, inputs: Vec<Output>| {
        let node = Node::new(
            format!("_{}", graph.nodes().len()),
            op.into(),
            DeviceName::default(),
            attrs,
        )?;
        graph.try_push(Node { inputs, ..node })
    };
    let port = |index: usize, code| {
        Attrs::from_values([("index", Value::I(index as i64)), ("T", Value::Type(code))])
    };
    let mut args = Vec::new();
    for (index, code) in codes(&function.inputs).enumerate() {
        args.push(Output { node: add(ops::ARG, port(index, code.0), Vec::new())?, slot: 0 });
    }
    let node = add("PartitionedCall", Attrs::from_values(function.call_attrs()), args)?;
    for (slot, code) in codes(&function.outputs).enumerate() {
        add(ops::RETVAL, port(slot, code.0), vec![Output { node, slot }])?;
    }
    let targets = graph.nodes().iter().map(|node| node.name.clone()).collect();
    let asked = Request::resolve(&graph, &Signature { targets, ..Signature::default() })?;
    let lowered = lower::lower(&asked, &prune::prune(&asked).order, &Target::default())?;
    let request = lowered.as_ref().map(|it| it.request(&asked)).unwrap_or(asked);
    let needed = prune::prune(&request);
    needed.check(&request, 0)?;
    let frames = Frames::new(request.graph, &needed.order, |_| false)?;
    let anywhere = [DeviceName::default()];
    let mut partitioner = partition::Partitioner::new(&request, &frames, &anywhere, &[], 0);
    needed.order.iter().try_for_each(|&id| partitioner.add_node(id, 0, 0))?;
    Ok(partitioner.finish()?.0.remove(0))
}
