//! What the tests of sessions and of eager calls share.

use tensorlane::{DType, Node, Result, Server, World};

/// Runs `lead` on rank 0, while the others serve.
pub fn lead_on_rank_0(world: &World, lead: impl FnOnce(&Server) -> Result<()>) -> Result<()> {
    let server = Server::start(world, &Default::default())?;
    if world.rank() == 0 {
        lead(&server)?;
        server.stop()?;
    }
    server.join()
}

pub fn int_node(name: &str, op: &str, inputs: &[&str]) -> Node {
    Node::new(name, op, inputs).attr("T", DType::I32)
}
