//! Which tensors to watch, and where their samples go.

use std::sync::Arc;

use regex_lite::Regex;
use tensorlane_base::error;
use tensorlane_tensor::Tensor;

use crate::{DebugOp, Sink};

/// Picks outputs of nodes.
#[derive(Clone, Debug)]
pub enum Selector {
    /// Matches by node name and output slot. `None` matches any.
    Exact(Option<String>, Option<usize>),
    /// Matches outputs whose `node` or `node:slot` equals the text, or fully matches it as a
    /// regular expression.
    Pattern(String, Option<Regex>),
}

impl Selector {
    /// A name or a regular expression. Text that is not a valid expression still matches as a name.
    pub fn pattern(text: &str) -> Self {
        let whole = Regex::new(text).and_then(|_| Regex::new(&format!("^(?s:{text})$")));
        Self::Pattern(text.into(), whole.ok())
    }

    /// Whether it picks this output.
    pub fn picks(&self, node: &str, slot: usize) -> bool {
        match self {
            Self::Exact(name, only) => {
                only.is_none_or(|it| it == slot) && name.as_ref().is_none_or(|it| it == node)
            }
            Self::Pattern(text, regex) => [node, &format!("{node}:{slot}")]
                .iter()
                .any(|name| name == text || regex.as_ref().is_some_and(|it| it.is_match(name))),
        }
    }

    /// The error for a selector that matches none of `things`.
    pub fn no_match_error(&self, things: &str) -> tensorlane_base::Error {
        let text = match self {
            Self::Exact(name, _) => name.as_deref().unwrap_or("*"),
            Self::Pattern(text, Some(_)) => text,
            Self::Pattern(text, None) => {
                return error!(
                    NotFound,
                    "'{text:.200}' is no regular expression, and names no {things}"
                );
            }
        };
        error!(
            NotFound,
            "'{text:.200}' matches no {things}; give a whole name, or a regular expression for \
             one such as 'dense/.*'"
        )
    }
}

/// A debug op to apply to some outputs, and the sink for its results.
#[derive(Clone)]
pub struct Watch {
    /// The outputs to watch. Those that are not tensors are skipped.
    pub selector: Selector,
    /// The debug op to apply to each.
    pub op: DebugOp,
    /// Where the results go.
    pub sink: Arc<dyn Sink>,
    /// Whether the sink is asked each time if it wants the sample.
    pub is_gated: bool,
    /// Whether a summary is left out if it counts no NaN and no infinity.
    pub mutes_healthy: bool,
    /// Whether an output of a dtype that `op` rejects is an error. Otherwise it is skipped.
    pub is_strict: bool,
    /// Whether it is an error if the selector matches nothing in a step.
    pub is_required: bool,
}

impl Watch {
    /// A watch with every option off.
    pub fn new(selector: Selector, op: DebugOp, sink: Arc<dyn Sink>) -> Self {
        Self {
            selector,
            op,
            sink,
            is_gated: false,
            mutes_healthy: false,
            is_strict: false,
            is_required: false,
        }
    }

    /// Whether `made`, a result of its op, should be dropped as healthy.
    pub fn mutes(&self, made: &Tensor) -> bool {
        let is_healthy = |it: &[f64]| matches!(it, [_, _, 0.0, 0.0, _, _, _, 0.0, ..]);
        self.mutes_healthy && made.as_slice().is_ok_and(is_healthy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_a_name_or_matches_a_whole_one() {
        let picks = |text, node, slot| Selector::pattern(text).picks(node, slot);
        assert!(picks("a/.*", "a/b", 3) && picks("a|b", "b", 0) && picks("a:1", "a", 1));
        assert!(picks("odd(", "odd(", 0) && picks("x+y", "x+y", 0) && picks(".*", "a\nb", 0));
        assert!(!picks("a", "ab", 0) && !picks("a|b", "ab", 0) && !picks("a:1", "a", 0));
        assert!(!picks("a)|(.*", "b", 0));
    }
}
