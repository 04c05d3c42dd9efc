//! The stacks in which a loop of switches and merges keeps what its gradient needs.

use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{ensure, error};
use tensorlane_graph::Node;

use super::elements::MAX_ELEMENTS;
use super::{Found, Scope, quick};
use crate::value::Value;

pub struct Stack {
    most: usize,
    values: Mutex<Vec<Value>>,
}

pub fn find(node: &Node, _: &Scope) -> Found {
    match node.op.as_str() {
        "StackV2" => quick(|[most], _| {
            let most = MAX_ELEMENTS.min(most.int()?.try_into().unwrap_or(MAX_ELEMENTS));
            Ok([Value::Stack(Arc::new(Stack { most, values: Mutex::default() }))])
        }),
        "StackPushV2" => quick(|[stack, value], _| {
            let stack = stack.stack()?;
            let value = value.settled()?;
            ensure!(
                !matches!(value, Value::Stack(_)),
                InvalidArgument,
                "a stack cannot hold a stack"
            );
            let mut values = stack.values.lock();
            ensure!(
                values.len() < stack.most,
                InvalidArgument,
                "the stack is full, with {} elements",
                stack.most
            );
            values.push(value.clone());
            Ok([value])
        }),
        "StackPopV2" => quick(|[stack], _| {
            let top = stack.stack()?.values.lock().pop();
            Ok([top.ok_or_else(|| error!(InvalidArgument, "the stack is empty"))?])
        }),
        "StackCloseV2" => quick(|[stack], _| {
            stack.stack()?.values.lock().clear();
            Ok([])
        }),
        _ => Ok(None),
    }
}
