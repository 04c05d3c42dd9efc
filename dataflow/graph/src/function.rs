//! Functions: instantiating one for a call, finding those that a partition needs, and converting a
//! graph to one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tensorlane_base::{Context, Result, ensure, error};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::op_def::ArgDef;
use tensorlane_formats::proto::{AttrValue, FunctionDef, NameAttrList, NodeDef, OpDef};

use crate::attrs::type_list;
use crate::{Attrs, Graph, Node, Output, TypeCode, names, ops};

/// The most tensors in an argument that is a list.
const MAX_LIST: usize = 1 << 16;

/// A function instantiated with values for its attributes.
#[derive(Clone)]
pub(crate) struct Function {
    pub def: Arc<FunctionDef>,
    called: NameAttrList,
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
}

/// A tensor or a list of them.
#[derive(Clone)]
pub(crate) struct Argument {
    pub name: String,
    pub codes: Vec<TypeCode>,
}

pub(crate) fn codes(arguments: &[Argument]) -> impl Iterator<Item = TypeCode> + Clone {
    arguments.iter().flat_map(|it| &it.codes).copied()
}

impl Argument {
    fn of(def: &ArgDef, attrs: &Attrs) -> Result<Self> {
        let codes = if def.type_list_attr.is_empty() {
            let code = match &*def.type_attr {
                "" => TypeCode(def.r#type),
                attr => attrs.get(attr)?,
            };
            let count = if def.number_attr.is_empty() { 1 } else { attrs.get(&def.number_attr)? };
            let name = &def.name;
            ensure!(count <= MAX_LIST, InvalidArgument, "'{name}' has over {MAX_LIST} tensors");
            vec![code; count]
        } else {
            attrs.get(&def.type_list_attr)?
        };
        Ok(Self { name: def.name.clone(), codes })
    }
}

impl Function {
    pub fn find(graph: &Graph, called: &NameAttrList) -> Result<Self> {
        let name = &called.name;
        let mut called = called.clone();
        let missing = || error!(NotFound, "the function '{name}' is not in the graph");
        let def = graph.functions.get(name).ok_or_else(missing)?.clone();
        let nameless = || error!(InvalidArgument, "a function has no name");
        let OpDef { input_arg, output_arg, attr, .. } =
            def.signature.as_ref().ok_or_else(nameless)?;
        for (name, default) in
            attr.iter().filter_map(|it| Some((&it.name, it.default_value.clone()?)))
        {
            called.attr.entry(name.clone()).or_insert(default);
        }
        let attrs = Attrs::from_def(called.attr.clone());
        let all = |defs: &[ArgDef]| {
            let all = defs.iter().map(|def| Argument::of(def, &attrs)).collect::<Result<_>>();
            all.context(|| format!("function '{name}'"))
        };
        let inputs = all(input_arg)?;
        let outputs = all(output_arg)?;
        Ok(Self { def, called, inputs, outputs })
    }

    /// The function that `node` calls, if its op is the name of one.
    pub fn of(graph: &Graph, node: &Node) -> Result<Option<Self>> {
        let is_call = node.types.is_none() && graph.functions.contains_key(&node.op);
        let called = || NameAttrList { name: node.op.clone(), attr: node.attrs.to_def() };
        is_call.then(|| Self::find(graph, &called())).transpose()
    }

    pub fn name(&self) -> &String {
        &self.called.name
    }

    /// The attributes of a node that calls it.
    pub fn call_attrs(&self) -> [(&'static str, Value); 3] {
        let list = |all| type_list(codes(all).map(|code| code.0));
        let function = Value::Func(self.called.clone());
        [("f", function), ("Tin", list(&self.inputs)), ("Tout", list(&self.outputs))]
    }

    /// Substitutes the function's attribute values for the placeholders in a body node's `attrs`.
    pub fn bind(&self, attrs: &mut BTreeMap<String, AttrValue>) -> Result<()> {
        for attr in attrs.values_mut() {
            match &mut attr.value {
                Some(Value::Placeholder(name)) => {
                    let missing = || error!(InvalidArgument, "attribute '{name}' is missing");
                    *attr = self.called.attr.get(name).ok_or_else(missing)?.clone();
                }
                Some(Value::Func(inner)) => self.bind(&mut inner.attr)?,
                Some(Value::List(list)) => {
                    list.func.iter_mut().try_for_each(|inner| self.bind(&mut inner.attr))?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn collect_functions<'a>(attrs: &'a BTreeMap<String, AttrValue>, names: &mut Vec<&'a String>) {
    for attr in attrs.values() {
        let called = match &attr.value {
            Some(Value::Func(function)) => std::slice::from_ref(function),
            Some(Value::List(list)) => &list.func,
            _ => &[],
        };
        for function in called {
            names.push(&function.name);
            collect_functions(&function.attr, names);
        }
    }
}

impl Graph {
    /// The definition of the function with this name.
    pub fn function(&self, name: &str) -> Option<&FunctionDef> {
        self.functions.get(name).map(|it| &**it)
    }

    /// The dtypes of the outputs of `node`, even if its op is a function.
    pub(crate) fn output_codes(&self, node: &Node) -> Result<Vec<TypeCode>> {
        Ok(match Function::of(self, node)? {
            Some(function) => codes(&function.outputs).collect(),
            None => (0..node.output_count()).filter_map(|slot| node.output_code(slot)).collect(),
        })
    }

    /// The functions that are reachable from the `_Call` nodes of `partition`.
    pub(crate) fn reached_from(&self, partition: &Self) -> BTreeMap<String, Arc<FunctionDef>> {
        let calls = partition.nodes().iter().filter(|node| node.op == ops::CALL);
        let attrs = Vec::from_iter(calls.map(|it| it.attrs.to_def()));
        let mut names = Vec::new();
        attrs.iter().for_each(|attrs| collect_functions(attrs, &mut names));
        let mut reached = BTreeMap::new();
        while let Some(name) = names.pop() {
            let Some(def) = self.functions.get(name) else { continue };
            if reached.insert(name.clone(), def.clone()).is_none() {
                for node in &def.node_def {
                    names.push(&node.op);
                    collect_functions(&node.attr, &mut names);
                }
            }
        }
        reached
    }

    /// Converts the graph to a function that runs all its nodes. `inputs` name its placeholders,
    /// and `outputs` name any tensors.
    pub fn to_function(
        &self,
        name: &str,
        inputs: &[&str],
        outputs: &[&str],
    ) -> Result<FunctionDef> {
        ensure!(ops::find(name).is_none(), AlreadyExists, "an op has that name");
        let nodes = self.nodes();
        let find = |name: &str| {
            let (node, slot) = names::split(name);
            let node =
                self.find(node).ok_or_else(|| error!(NotFound, "it has no node '{node}'"))?;
            Result::<_>::Ok(Output { node, slot })
        };
        let argument = |name: String, Output { node, slot }| {
            let lacking = || error!(InvalidArgument, "{} has no known output {slot}", nodes[node]);
            let code = *self.output_codes(&nodes[node])?.get(slot).ok_or_else(lacking)?;
            Result::<_>::Ok(ArgDef { name, r#type: code.0, ..ArgDef::default() })
        };
        let mut signature = OpDef { name: name.into(), ..OpDef::default() };
        let mut def = FunctionDef::default();
        let mut given = BTreeSet::new();
        for input in inputs {
            let tensor = find(input)?;
            let fits = nodes[tensor.node].op == ops::PLACEHOLDER && given.insert(tensor.node);
            ensure!(fits, InvalidArgument, "the input '{input}' is repeated, or no placeholder");
            signature.input_arg.push(argument(nodes[tensor.node].name.clone(), tensor)?);
        }
        // In `node::N` the output argument's name is empty, which makes N the slot.
        let refer = |tensor: &Output| match &nodes[tensor.node].name {
            name if given.contains(&tensor.node) => name.clone(),
            name => format!("{name}::{}", tensor.slot),
        };
        let mut unread = BTreeSet::from_iter((0..nodes.len()).filter(|id| !given.contains(id)));
        for (index, output) in outputs.iter().enumerate() {
            let name = format!("output_{index}");
            let tensor = find(output)?;
            unread.remove(&tensor.node);
            def.ret.insert(name.clone(), refer(&tensor));
            signature.output_arg.push(argument(name, tensor)?);
        }
        for (id, (node, plain)) in nodes.iter().zip(self.to_def().node).enumerate() {
            if !given.contains(&id) {
                ensure!(node.op != ops::PLACEHOLDER, InvalidArgument, "{node} is not an input");
                let controls = node.controls.iter().map(|&it| self.control_name(it));
                let input = node.inputs.iter().map(refer).chain(controls).collect();
                def.node_def.push(NodeDef { input, ..plain });
            }
            for read in node.inputs.iter().map(|it| &it.node).chain(&node.controls) {
                unread.remove(read);
            }
        }
        def.control_ret.extend(unread.iter().map(|&id| (id.to_string(), nodes[id].name.clone())));
        Ok(FunctionDef { signature: Some(signature), ..def })
    }
}
