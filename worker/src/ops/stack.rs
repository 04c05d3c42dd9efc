//! The stack ops, with which a v1 while loop saves values for its gradient.

use std::sync::Arc;

use tensorlane_graph::Node;

use super::operation::{Found, quick};
use crate::state::Scope;
use crate::state::elements::MAX_ELEMENTS;
use crate::value::{Stack, Value};

pub fn find(node: &Node, _: &Scope) -> Found {
    match node.op.as_str() {
        "StackV2" => quick(|[max_len], _| {
            let max_len = MAX_ELEMENTS.min(max_len.int()?.try_into().unwrap_or(MAX_ELEMENTS));
            Ok([Value::Stack(Arc::new(Stack::new(max_len)))])
        }),
        "StackPushV2" => quick(|[stack, value], _| {
            let stack = stack.stack()?;
            let value = value.into_host_value()?;
            stack.push(&value)?;
            Ok([value])
        }),
        "StackPopV2" => quick(|[stack], _| Ok([stack.stack()?.pop()?])),
        "StackCloseV2" => quick(|[stack], _| {
            stack.stack()?.clear();
            Ok([])
        }),
        _ => Ok(None),
    }
}
