//! Lowering calls, `If`, `Case`, `While` and `IdentityN`.

use tensorlane_base::{Result, ensure, error};
use tensorlane_formats::proto::NameAttrList;
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::DType;

use super::lowerer::{Lowerer, Outcome, Scope, Typed};
use crate::attrs::flag_attrs;
use crate::function::{Function, codes};
use crate::{Node, NodeId, Output, TypeCode, ops};

const BOOL: TypeCode = TypeCode(DType::Bool as i32);

pub(super) fn typed_inputs(node: &Node) -> Vec<Typed> {
    let typed = |(index, &input)| Some((input, node.input_code(index)?));
    node.inputs.iter().enumerate().filter_map(typed).collect()
}

fn slot(node: NodeId, slot: usize, code: TypeCode) -> Typed {
    (Output { node, slot }, code)
}

impl Lowerer {
    pub(super) fn function(&self, node: &Node, attr: &str) -> Result<Function> {
        Function::find(&self.graph, node.attrs.get(attr)?)
    }

    /// Lowers `IdentityN` to one `Identity` for each input, since they may be on different devices.
    pub(super) fn identity_n(&mut self, node: &Node, scope: Scope) -> Result<Outcome> {
        let inputs = self.identities(&format!("{}/given", node.name), &typed_inputs(node), &[])?;
        let arrivals = inputs.iter().map(|(input, _)| input.node);
        let mut effects: Vec<_> = arrivals.chain(node.controls.iter().copied()).collect();
        if effects.len() > 1 {
            effects = vec![self.add(format!("{}/start", node.name), "NoOp", [], &[], &effects)?];
        }
        effects.extend(scope.pivot.filter(|_| effects.is_empty()));
        Ok(Outcome { outputs: inputs, effects })
    }

    /// Lowers a `PartitionedCall`, or a node whose op is the name of a function.
    pub(super) fn call(&mut self, node: &Node, scope: Scope) -> Result<Outcome> {
        let (function, inputs) = match Function::of(&self.graph, node)? {
            Some(function) => {
                let want = codes(&function.inputs).count();
                let got = node.inputs.len();
                ensure!(want == got, InvalidArgument, "it has {got} inputs, not {want}");
                let inputs = node.inputs.iter().copied().zip(codes(&function.inputs)).collect();
                (function, inputs)
            }
            None => (self.function(node, "f")?, typed_inputs(node)),
        };
        let (args, scope) = self.gate_inputs(node, inputs, scope)?;
        self.call_with(&function, node, &args, scope)
    }

    /// Inlines a call whose arguments have been through `gate_inputs`.
    pub(super) fn call_with(
        &mut self,
        function: &Function,
        node: &Node,
        args: &[Typed],
        scope: Scope,
    ) -> Result<Outcome> {
        let mut outcome = self.inline(function, node, &node.name, args, scope.clone())?;
        let waits = scope.pivot.filter(|_| !node.controls.is_empty() || outcome.outputs.is_empty());
        outcome.effects =
            self.join(&node.name, [outcome.effects, waits.into_iter().collect()].concat())?;
        Ok(outcome)
    }

    /// Joins `nodes` into at most one control dependency.
    fn join(&mut self, name: &str, nodes: Vec<NodeId>) -> Result<Vec<NodeId>> {
        if nodes.len() <= 1 {
            return Ok(nodes);
        }
        Ok(vec![self.add(format!("{name}/effects"), "NoOp", [], &[], &nodes)?])
    }

    fn predicate_of(&mut self, name: &str, value: Typed, controls: &[NodeId]) -> Result<Typed> {
        Ok((self.pass(format!("{name}/truth"), "ToBool", value, controls)?.0, BOOL))
    }

    fn switch(
        &mut self,
        name: String,
        (data, code): Typed,
        selector: Typed,
        ways: usize,
    ) -> Result<NodeId> {
        let op = if selector.1 == BOOL { "Switch" } else { ops::SWITCH_N };
        let attrs = [("T", Value::Type(code.0)), ("num_outs", Value::I(ways as i64))];
        self.add(name, op, attrs, &[data, selector.0], &[])
    }

    fn merge(&mut self, name: String, inputs: &[Typed]) -> Result<Typed> {
        let code = inputs[0].1;
        let sources: Vec<_> = inputs.iter().map(|it| it.0).collect();
        let attrs = [("T", Value::Type(code.0)), ("N", Value::I(inputs.len() as i64))];
        Ok(slot(self.add(name, "Merge", attrs, &sources, &[])?, 0, code))
    }

    pub(super) fn conditional(&mut self, node: &Node, scope: Scope) -> Result<Outcome> {
        let name = &node.name;
        let (inputs, scope) = self.gate_inputs(node, typed_inputs(node), scope)?;
        let (selector, branches) = if node.op.ends_with("If") {
            let branches =
                vec![self.function(node, "else_branch")?, self.function(node, "then_branch")?];
            (self.predicate_of(name, inputs[0], &[])?, branches)
        } else {
            let branches = node.attrs.get::<&[NameAttrList]>("branches")?.iter();
            (inputs[0], branches.map(|it| Function::find(&self.graph, it)).collect::<Result<_>>()?)
        };
        ensure!(!branches.is_empty(), InvalidArgument, "it has no branches");
        let branches: Vec<_> = branches.iter().map(|function| (function, node)).collect();
        self.branch(node, &branches, selector, &inputs[1..], scope)
    }

    /// Switches each input to one branch, and merges each output from all of them. A branch is a
    /// function and the calling node whose device it inherits.
    pub(super) fn branch(
        &mut self,
        node: &Node,
        branches: &[(&Function, &Node)],
        selector: Typed,
        inputs: &[Typed],
        scope: Scope,
    ) -> Result<Outcome> {
        let name = &node.name;
        let given = || [selector].into_iter().chain(inputs.iter().copied());
        let switch = |(at, input)| {
            self.switch(format!("{name}/switch_{at}"), input, selector, branches.len())
        };
        let switches = given().enumerate().map(switch).collect::<Result<Vec<_>>>()?;

        // The selector goes through each branch too, to signal that the branch has finished.
        let mut ends = vec![Vec::new(); 1 + node.output_count()];
        let mut has_effects = false;
        for (way, &(branch, caller)) in branches.iter().enumerate() {
            let prefix = &format!("{name}/branch_{way}");
            let args: Vec<_> =
                switches.iter().zip(given()).map(|(&it, (_, code))| slot(it, way, code)).collect();
            let pivot = self.identity(format!("{prefix}/pivot"), args[0], &[])?;
            let scope = Scope { pivot: Some(pivot.0.node), ..scope.clone() };
            let Outcome { outputs, effects } =
                self.inline(branch, caller, prefix, &args[1..], scope)?;
            let fits = outputs.len() == node.output_count();
            ensure!(fits, InvalidArgument, "a branch gives {} outputs", outputs.len());
            has_effects |= !effects.is_empty();
            ends[0].push(self.identity(format!("{prefix}/done"), pivot, &effects)?);
            ends[1..].iter_mut().zip(outputs).for_each(|(end, output)| end.push(output));
        }
        let merge = |(at, end): (_, &Vec<_>)| self.merge(format!("{name}/merge_{at}"), end);
        let mut outputs = ends.iter().enumerate().map(merge).collect::<Result<Vec<_>>>()?;
        let done = outputs.remove(0).0.node;
        let effects = Vec::from_iter((has_effects || outputs.is_empty()).then_some(done));
        Ok(Outcome { outputs, effects })
    }

    /// Lowers `While`. Each loop variable goes through `Enter`, `Merge` and `Switch`, and then to
    /// the body or to `Exit`. One that the body leaves unchanged enters once, as a loop constant.
    ///
    /// An extra variable, the token, comes first. It waits for the body's side effects, and the
    /// next condition waits for it.
    pub(super) fn while_loop(&mut self, node: &Node, scope: Scope) -> Result<Outcome> {
        let name = &node.name;
        let (inputs, scope) = self.gate_inputs(node, typed_inputs(node), scope)?;
        let condition = self.function(node, "cond")?;
        let body = self.function(node, "body")?;
        let token =
            self.add(format!("{name}/baton"), "Const", flag_attrs(), &[], scope.pivot.as_slice())?;
        let inputs = [&[slot(token, 0, BOOL)], &inputs[..]].concat();
        let mut unchanged = [vec![false], body.unchanged()].concat();
        unchanged.resize(inputs.len(), false);
        // The token's node name is unique, so it serves as the frame name.
        let frame = self.graph.nodes()[token].name.clone();

        let mut heads: Vec<Typed> = Vec::new();
        for (at, (&(input, code), &is_constant)) in inputs.iter().zip(&unchanged).enumerate() {
            let attrs = [
                ("T", Value::Type(code.0)),
                ("frame_name", Value::S(frame.clone().into())),
                ("is_constant", Value::B(is_constant)),
                ("parallel_iterations", Value::I(node.attrs.get_or("parallel_iterations", 10)?)),
            ];
            let enter = slot(
                self.add(format!("{name}/enter_{at}"), "Enter", attrs, &[input], &[])?,
                0,
                code,
            );
            heads.push(match is_constant {
                true => {
                    self.identity(format!("{name}/constant_{at}"), enter, &[heads[0].0.node])?
                }
                false => self.merge(format!("{name}/merge_{at}"), &[enter; 2])?,
            });
        }
        let inner = Scope { pivot: Some(heads[0].0.node), ..scope.clone() };
        let mut test =
            self.inline(&condition, node, &format!("{name}/cond"), &heads[1..], inner)?;
        let &[predicate] = &test.outputs[..] else {
            return Err(error!(
                InvalidArgument,
                "its condition gives {} outputs",
                test.outputs.len()
            ));
        };
        test.effects.push(heads[0].0.node);
        let predicate = self.predicate_of(name, predicate, &test.effects)?.0;
        let predicate =
            slot(self.add(format!("{name}/LoopCond"), "LoopCond", [], &[predicate], &[])?, 0, BOOL);

        let mut args = Vec::new();
        let mut outputs = Vec::new();
        for (at, &head) in heads.iter().enumerate() {
            let switch = self.switch(format!("{name}/switch_{at}"), head, predicate, 2)?;
            outputs.push(self.pass(
                format!("{name}/exit_{at}"),
                "Exit",
                slot(switch, 0, head.1),
                &[],
            )?);
            args.push(slot(switch, 1, head.1));
        }
        let pivot = self.identity(format!("{name}/pivot"), args[0], &[])?;
        let inner = Scope { pivot: Some(pivot.0.node), ..scope };
        let iteration = self.inline(&body, node, &format!("{name}/body"), &args[1..], inner)?;
        let fits = iteration.outputs.iter().map(|it| it.1).eq(args[1..].iter().map(|it| it.1));
        ensure!(
            fits,
            InvalidArgument,
            "its body's outputs differ from its inputs in number or dtype"
        );
        for (at, &result) in
            [pivot].iter().chain(&iteration.outputs).enumerate().filter(|&(at, _)| !unchanged[at])
        {
            let effects = if at == 0 { &iteration.effects[..] } else { &[] };
            let next = self.pass(format!("{name}/next_{at}"), "NextIteration", result, effects)?;
            self.graph.node_mut(heads[at].0.node).inputs[1] = next.0;
        }
        // Every output depends on the last predicate, and so on all side effects.
        let done = outputs.remove(0).0.node;
        Ok(Outcome { effects: Vec::from_iter(outputs.is_empty().then_some(done)), outputs })
    }
}
