//! Copying a function's nodes into the graph.

use foldhash::HashMap;
use tensorlane_base::{Context, Result, ensure, error};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::DeviceName;

use super::lowerer::{Lowerer, Outcome, Scope, Typed, is_replaced, is_switch};
use crate::attrs::text_list;
use crate::function::{Argument, Function, codes};
use crate::{Node, NodeId, Output, ops};

impl Function {
    /// For each argument, whether the function returns it unchanged at the same position. Empty if
    /// any argument or result is a list.
    pub(super) fn unchanged(&self) -> Vec<bool> {
        // An `Identity` with a control input does not count, since it may be there to force a side
        // effect.
        let identities =
            self.def.node_def.iter().filter(|node| node.op == "Identity" && node.input.len() == 1);
        let sources: HashMap<_, _> =
            identities.filter_map(|it| Some((&*it.name, it.input.first()?))).collect();
        let is_unchanged = |(input, output): (&Argument, &Argument)| {
            let before = |name: &&String| sources.get(name.split(':').next()?).copied();
            std::iter::successors(self.def.ret.get(&output.name), before)
                .take(4)
                .any(|it| *it == input.name)
        };
        let is_plain = self.inputs.iter().chain(&self.outputs).all(|it| it.codes.len() == 1);
        self.inputs.iter().zip(&self.outputs).filter(|_| is_plain).map(is_unchanged).collect()
    }
}

/// The nodes and list arguments of one inlined copy, by their names in the function.
#[derive(Default)]
struct Names<'a> {
    nodes: HashMap<&'a str, NodeId>,
    /// The arguments that are lists of any length but one.
    lists: HashMap<&'a str, Vec<Output>>,
}

impl Lowerer {
    /// Inlines `function` for the node `caller`, with `prefix` before its nodes' names.
    pub(super) fn inline(
        &mut self,
        function: &Function,
        caller: &Node,
        prefix: &str,
        args: &[Typed],
        mut scope: Scope,
    ) -> Result<Outcome> {
        let name = function.name();
        let results = codes(&function.outputs);
        ensure!(
            codes(&function.inputs).eq(args.iter().map(|arg| arg.1)),
            InvalidArgument,
            "its inputs differ from those of '{name}' in number or dtype"
        );
        let (outputs, effects) = if scope.callers.contains(name) {
            let inputs: Vec<_> = args.iter().map(|arg| arg.0).collect();

            let node = self.add(
                format!("{prefix}/{name}"),
                ops::CALL,
                function.call_attrs(),
                &inputs,
                scope.pivot.as_slice(),
            )?;
            self.graph.node_mut(node).device =
                DeviceName { kind: None, index: None, ..caller.device.clone() };
            ((0..results.clone().count()).map(|slot| Output { node, slot }).collect(), vec![node])
        } else {
            scope.callers.push(name.clone());
            self.copy(function, caller, prefix, args, scope)
                .context(|| format!("function '{name}'"))?
        };
        Ok(Outcome { outputs: Vec::into_iter(outputs).zip(results).collect(), effects })
    }

    fn copy(
        &mut self,
        function: &Function,
        caller: &Node,
        prefix: &str,
        mut args: &[Typed],
        mut scope: Scope,
    ) -> Result<(Vec<Output>, Vec<NodeId>)> {
        let def = &*function.def;
        let mut names = Names::default();
        for Argument { name, codes } in &function.inputs {
            let whole = format!("{prefix}/{name}");
            let given = args.split_off(..codes.len());
            if let Some(&[one]) = given {
                names.nodes.insert(name, self.identity(whole, one, &[])?.0.node);
            } else {
                let all = self.identities(&whole, given.unwrap_or_default(), &[])?;
                names.lists.insert(name, all.iter().map(|it| it.0).collect());
            }
        }
        let first = self.graph.nodes().len();
        for def in &def.node_def {
            let mut bound = def.clone();
            function.bind(&mut bound.attr)?;
            let mut node = Node::from_def(bound)?;
            ensure!(
                ops::is_public(&node.op) || is_replaced(&self.graph, &node),
                NotFound,
                "{node} has an unknown op"
            );
            node.name = format!("{prefix}/{}", node.name);
            scope.is_switched |= is_switch(&node);
            let is_new = names.nodes.insert(&def.name, self.push(node)?).is_none();
            ensure!(is_new, InvalidArgument, "two nodes are named '{}'", def.name);
        }
        for (id, def) in (first..).zip(&def.node_def) {
            let mut node = self.graph.nodes()[id].clone();
            for input in &def.input {
                match input.strip_prefix('^') {
                    Some(control) => node.controls.push(find(&names, control)?),
                    None => node.inputs.extend(self.tensors(&names, input)?),
                }
            }
            if node.inputs.is_empty() && node.controls.is_empty() {
                node.controls.extend(scope.pivot);
            }
            adapt_to_caller(&mut node, caller, prefix, |name| {
                Some(&self.graph.nodes()[*names.nodes.get(name)?].name)
            })?;
            if is_replaced(&self.graph, &node) {
                self.waiting.push((id, scope.clone()));
            }
            *self.graph.node_mut(id) = node;
        }
        let mut outputs = Vec::new();
        for Argument { name, codes } in &function.outputs {
            let missing = || error!(InvalidArgument, "nothing gives its output '{name}'");
            let given = self.tensors(&names, def.ret.get(name).ok_or_else(missing)?)?;
            let want = codes.len();
            let got = given.len();
            ensure!(want == got, InvalidArgument, "'{name}' gets {got} tensors, not {want}");
            outputs.extend(given);
        }
        let effects = def.control_ret.values().map(|name| find(&names, name));
        Ok((outputs, effects.collect::<Result<_>>()?))
    }

    /// Resolves `argument` or `node:output`, which may be a list, or either with `:index` after it.
    fn tensors(&self, names: &Names<'_>, name: &str) -> Result<Vec<Output>> {
        let nothing = || error!(InvalidArgument, "'{name}' names no tensor");
        let mut parts = name.splitn(3, ':');
        let first = parts.next().unwrap_or(name);
        let number = |text: Option<&str>| text.map(str::parse).transpose().map_err(|_| nothing());
        if let Some(list) = names.lists.get(first) {
            return match number(parts.next())? {
                Some(index) => Ok(vec![*<[_]>::get::<usize>(list, index).ok_or_else(nothing)?]),
                None => Ok(list.clone()),
            };
        }
        let id = find(names, first)?;
        let output = parts.next().unwrap_or_default();
        let node = &self.graph.nodes()[id];
        let slots = match Function::of(&self.graph, node)? {
            _ if output.is_empty() => 0..1,
            Some(Function { outputs, .. }) => {
                let at = outputs.iter().position(|it| it.name == output).ok_or_else(nothing)?;
                codes(&outputs[..at]).count()..codes(&outputs[..=at]).count()
            }
            None => node.slots(output)?,
        };
        let output = |slot| node.check_slot(slot).map(|()| Output { node: id, slot });
        match number(parts.next())? {
            Some(index) => Ok(vec![output(slots.start.checked_add(index).ok_or_else(nothing)?)?]),
            None => slots.map(output).collect(),
        }
    }
}

fn find(names: &Names<'_>, name: &str) -> Result<NodeId> {
    let missing = || error!(InvalidArgument, "it has no node '{name}'");
    names.nodes.get(name).copied().ok_or_else(missing)
}

/// Adapts an inlined node: it inherits its caller's device, and its frame name and colocation
/// constraints are renamed to those of this copy.
fn adapt_to_caller<'a>(
    node: &mut Node,
    caller: &Node,
    prefix: &str,
    renamed: impl Fn(&str) -> Option<&'a String>,
) -> Result<()> {
    if let Some(frame) = node.attrs.find::<&str>("frame_name")? {
        node.attrs = node.attrs.with("frame_name", Value::S(format!("{prefix}/{frame}").into()));
    }
    if let Some(classes) = node.attrs.find::<Vec<&str>>("_class")? {
        let others = classes.iter().filter_map(|class| renamed(class.strip_prefix("loc:@")?));
        let others = text_list(others.map(|name| format!("loc:@{name}")));
        node.attrs = node.attrs.with("_class", others);
    } else if node.device.job.is_none() && node.device.task.is_none() && node.op != "Identity" {
        node.device.job.clone_from(&caller.device.job);
        node.device.replica = caller.device.replica;
        node.device.task = caller.device.task;
    }
    if caller.device.is_gpu() && node.device.kind.is_none() {
        node.device = DeviceName { index: caller.device.index, ..node.device.gpu() };
    }
    Ok(())
}
