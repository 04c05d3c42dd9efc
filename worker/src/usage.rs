//! Analyses how a program uses each variable or queue that it takes or names. Eager calls are
//! ordered by the result.

use foldhash::HashSet;
use tensorlane_graph::{Node, Role, ops};

/// What a node does with a resource handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HandleUse {
    /// It outputs a handle to a resource that other programs can also name.
    Names,
    /// It passes its input on.
    Forwards,
    /// It passes its input on, and has a second output that is not a handle.
    Merges,
    Returns,
    Enqueues,
    Dequeues,
    Closes,
    /// It calls a function, which may do anything.
    Calls,
    Other,
}

impl HandleUse {
    pub fn of(node: &Node) -> Self {
        match (node.role(), &*node.op) {
            (Role::Merge, _) => Self::Merges,
            (Role::Switch | Role::Enter | Role::Exit | Role::Next, _) => Self::Forwards,
            (_, "Identity" | "RefIdentity") => Self::Forwards,
            (_, "FIFOQueueV2" | "VarHandleOp" | "Variable" | "VariableV2")
                if node.attrs.get_or("shared_name", "") != Ok(ops::ANONYMOUS) =>
            {
                Self::Names
            }
            (_, ops::RETVAL) => Self::Returns,
            (_, ops::CALL) => Self::Calls,
            (_, "QueueEnqueueV2" | "QueueEnqueueManyV2") => Self::Enqueues,
            (_, "QueueDequeueV2" | "QueueDequeueManyV2" | "QueueDequeueUpToV2") => Self::Dequeues,
            // A close that cancels pending enqueues must be able to overtake them.
            (_, "QueueCloseV2") if node.attrs.get("cancel_pending_enqueues") != Ok(true) => {
                Self::Closes
            }
            _ => Self::Other,
        }
    }
}

/// All that a program does with one handle.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The most enqueues, or `usize::MAX` if a loop or a function may repeat them. A close counts
    /// as one.
    pub enqueues: usize,
    pub dequeues: usize,
    /// Whether it does anything else: asks a queue's size, closes it, or reads or writes a variable.
    pub accesses: bool,
    /// Whether the handle may be among its results.
    pub returns: bool,
}

impl Usage {
    /// Follows the handle that node `source` outputs. `visit` returns a node's use of it and the
    /// node's consumers.
    pub fn trace<I: Iterator<Item = usize>>(
        source: usize,
        has_loops: bool,
        visit: impl Fn(usize) -> (HandleUse, I),
    ) -> Self {
        let runs = if has_loops { usize::MAX } else { 1 };
        let mut usage = Self::default();
        let mut seen = HashSet::default();
        let mut next = Vec::from_iter(visit(source).1);
        while let Some(node) = next.pop() {
            if !seen.insert(node) {
                continue;
            }
            let (handle_use, readers) = visit(node);
            match handle_use {
                HandleUse::Forwards | HandleUse::Merges => next.extend(readers),
                HandleUse::Returns => usage.returns = true,
                HandleUse::Enqueues => usage.enqueues = usage.enqueues.saturating_add(runs),
                HandleUse::Dequeues => usage.dequeues = usage.dequeues.saturating_add(runs),
                HandleUse::Closes => {
                    usage.enqueues = usage.enqueues.saturating_add(runs);
                    usage.accesses = true;
                }
                HandleUse::Calls => {
                    usage.enqueues = usize::MAX;
                    usage.dequeues = usize::MAX;
                    usage.accesses = true;
                }
                HandleUse::Names | HandleUse::Other => usage.accesses = true,
            }
        }
        usage
    }

    /// Whether the program only returns the handle, and so cannot observe what other calls have
    /// done.
    pub fn only_returns(&self) -> bool {
        self.returns && !self.accesses && self.enqueues == 0 && self.dequeues == 0
    }
}
