//! A session's graph, which it shares with its partial runs.

use foldhash::HashMap;
use tensorlane_graph::Graph;

#[derive(Default)]
pub struct SessionGraph {
    pub graph: Graph,
    /// The device of each variable and queue that has been placed, by node name. Later plans must
    /// keep it there.
    pub pinned: HashMap<String, usize>,
}
