//! Planning an eager call: one op or function, whose arguments may be on any device.

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{AttrValue, GraphDef, NodeDef};
use tensorlane_tensor::{DType, DeviceName};

use super::lower::{Lowered, lower};
use super::partition::FeedFetchMode;
use super::prune::prune;
use super::request::Request;
use super::{Feed, Partition, Signature, Target, distribute};
use crate::function::{Function, codes};
use crate::{Graph, Node, NodeId, Output, PartialShape, Role, TypeCode, ops};

/// The properties of one argument that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Argument {
    /// Its type.
    pub code: TypeCode,
    /// Where it can be read.
    pub reach: Reach,
}

/// Where an argument can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    /// It can be sent to whichever device needs it.
    Anywhere,
    /// It is a handle to state on the device with this index.
    Only(usize),
    /// It is a packed tensor, with a separate value on each device.
    Packed,
}

/// How to run calls of an op or a function.
pub struct CallPlan {
    /// The partitions that have nodes. [`ports`] lists each one's arguments and results.
    pub partitions: Vec<Partition>,
    /// The type of each result, for one device after another.
    pub results: Vec<TypeCode>,
}

/// For each of a partition's `_Arg` or `_Retval` nodes in order: its index among all the call's
/// arguments or results, and whether it is on the GPU.
pub fn ports(partition: &Partition, op: &str) -> Result<Vec<(usize, bool)>> {
    let port = |node: &Node| Ok((node.attrs.get(ops::OVERALL)?, node.device.is_gpu()));
    partition.graph.nodes().iter().filter(|node| node.op == op).map(port).collect()
}

/// The types of the arguments that `def` takes, if its op is one of `library`'s functions.
pub fn parameters(library: &Graph, def: &NodeDef) -> Result<Option<Vec<TypeCode>>> {
    if library.function(&def.op).is_none() {
        return Ok(None);
    }
    check_attributes(library, def)?;
    let node = Node::from_def(NodeDef { name: "call".into(), ..def.clone() })?;
    Ok(Function::of(library, &node)?.map(|function| codes(&function.inputs).collect()))
}

/// Plans one call of `def` on each of `devices`. Only its op and attributes matter, and attributes
/// that follow from the arguments may be omitted. If `gathered`, results are sent to the client.
pub fn plan(
    library: &Graph,
    (def, devices): (&NodeDef, &[DeviceName]),
    arguments: &[Argument],
    target: &Target<'_>,
    gathered: bool,
) -> Result<CallPlan> {
    check_attributes(library, def)?;
    let mut graph = library.functions_alone();
    graph.extend(nodes(def, devices, arguments, target)?)?;
    let mut signature = Signature::default();
    signature.feeds.extend(graph.nodes()[..arguments.len()].iter().map(|it| it.name.clone()));
    let mut results = Vec::new();
    for node in &graph.nodes()[graph.nodes().len() - devices.len()..] {
        let codes = graph.output_codes(node)?;
        signature.targets.extend(codes.is_empty().then(|| node.name.clone()));
        signature.fetches.extend((0..codes.len()).map(|slot| format!("{}:{slot}", node.name)));
        results.extend(codes);
    }
    let asked = Request::resolve(&graph, &signature)?;
    let mut lowered = lower(&asked, &prune(&asked).order, target)?;
    if let Some(lowered) = &mut lowered {
        bypass_identities(&asked, lowered, arguments)?;
    }
    let request = lowered.as_ref().map(|it| it.request(&asked)).unwrap_or(asked);
    let needed = prune(&request);
    needed.check(&request, graph.nodes().len())?;
    let feed = |(argument, name): (&Argument, String)| Feed {
        name,
        dtype: DType::from_code(argument.code.0),
        shape: PartialShape::default(),
    };
    let feeds = arguments.iter().zip(signature.feeds).map(feed).collect();
    let mut plan =
        distribute(&request, &needed.order, feeds, target, FeedFetchMode::InPlace { gathered })?;
    plan.partitions.retain(|part| !part.graph.nodes().is_empty());
    Ok(CallPlan { partitions: plan.partitions, results })
}

/// Rejects every unknown attribute. A graph's nodes are checked less strictly, since they may come
/// from a newer TensorFlow.
fn check_attributes(library: &Graph, def: &NodeDef) -> Result<()> {
    let given = def.attr.keys().map(String::as_str);
    if let Some(known) = ops::attributes_of(&def.op) {
        return ops::check_attributes(given, known);
    }
    let Some(function) = library.function(&def.op) else { return Ok(()) };
    let declared = function.signature.iter().flat_map(|it| &it.attr).map(|it| &*it.name);
    ops::check_attributes(given, &Vec::from_iter(declared))
}

/// The call's graph: a placeholder for each argument, an `Identity` that pins each resource handle
/// to its device, and then the op.
fn nodes(
    def: &NodeDef,
    devices: &[DeviceName],
    arguments: &[Argument],
    target: &Target<'_>,
) -> Result<GraphDef> {
    let typed = |name, op: &str, attr: &str, code: TypeCode| NodeDef {
        name,
        op: op.into(),
        attr: [(attr.into(), AttrValue { value: Some(Value::Type(code.0)) })].into(),
        ..NodeDef::default()
    };
    let mut all = Vec::new();
    let mut holders = Vec::new();
    let mut input = Vec::new();
    for (index, &Argument { code, reach }) in arguments.iter().enumerate() {
        let name = format!("_input_{index}");
        let device = devices[0].to_string();
        all.push(NodeDef { device, ..typed(name.clone(), ops::PLACEHOLDER, "dtype", code) });
        input.push(name.clone());
        if let (Reach::Only(device), [one]) = (reach, devices) {
            // If the call is on the GPU of the handle's task, the handle goes there too.
            let home = &target.devices[device];
            let device = if home.gpu() == *one { one } else { home }.to_string();
            input[index] = format!("_held_{index}");
            let holder = typed(input[index].clone(), "Identity", "T", code);
            holders.push(NodeDef { device, input: vec![name], ..holder });
        }
    }
    let mut op = NodeDef { input, ..def.clone() };
    ops::infer_attrs(&mut op, &Vec::from_iter(arguments.iter().map(|it| it.code)))?;
    if matches!(&*op.op, "VarHandleOp" | "FIFOQueueV2") {
        let fresh = AttrValue { value: Some(Value::S(ops::ANONYMOUS.into())) };
        op.attr.entry("shared_name".into()).or_insert(fresh);
    }
    let stem = op.op.replace([':', '^'], "_");
    let copies = devices.iter().enumerate().map(|(index, device)| NodeDef {
        name: if index == 0 { stem.clone() } else { format!("{stem}_{index}") },
        device: device.to_string(),
        ..op.clone()
    });
    all.extend(holders.into_iter().chain(copies));
    Ok(GraphDef { node: all, ..GraphDef::default() })
}

/// Rewires nodes to read the call's arguments directly, bypassing the `Identity` nodes that
/// inlining adds. Each device then gets an argument straight from its owner, or its own component
/// of a packed one.
fn bypass_identities(
    asked: &Request<'_>,
    lowered: &mut Lowered,
    arguments: &[Argument],
) -> Result<()> {
    let request = lowered.request(asked);
    let order = prune(&request).order;
    let fetches = request.fetches;
    // For each node that forwards an argument: that argument, and the control inputs collected on
    // the way.
    let mut origins: HashMap<NodeId, (usize, Vec<NodeId>)> =
        (0..arguments.len()).map(|index| (index, (index, Vec::new()))).collect();
    let check_unpacked = |index: usize| {
        ensure!(
            arguments[index].reach != Reach::Packed,
            Unimplemented,
            "input {index} is packed, so it cannot be returned, or go into a loop or a branch"
        );
        Ok(())
    };
    for id in order {
        let node = lowered.graph.node_mut(id);
        let is_forwarding = node.op == "Identity" && node.device == DeviceName::default();
        for at in 0..node.inputs.len() {
            let Some((index, waits)) = origins.get(&node.inputs[at].node).cloned() else {
                continue;
            };
            if is_forwarding {
                origins.insert(id, (index, [waits, node.controls.clone()].concat()));
            } else if node.role() == Role::Plain && node.op != ops::CALL {
                node.inputs[at] = Output { node: index, slot: 0 };
                node.controls.extend(waits);
            } else {
                check_unpacked(index)?;
            }
        }
    }
    fetches.iter().filter_map(|it| origins.get(&it.node)).try_for_each(|it| check_unpacked(it.0))
}
