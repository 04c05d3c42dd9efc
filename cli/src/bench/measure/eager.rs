//! The benchmarks of eager calls: a tensor goes to another rank, is negated there, and is read back.

use tensorlane::{DType, Graph, Handle, Node, Op, Server, World};
use tensorlane_base::{Rank, Result, ensure};

use super::case::{Case, Measure, Pace};

/// Has rank 0 `sweep` the negation on `peer`, as a remote function if `is_function` and otherwise as an
/// op. The other ranks serve it meanwhile.
pub fn run(
    world: &World,
    peer: Rank,
    is_function: bool,
    sweep: impl FnOnce(Measure<'_>) -> Result<()>,
) -> Result<()> {
    let server = Server::start(world, &Default::default())?;
    if world.rank() != 0 {
        return server.join();
    }
    let eager = server.eager()?;
    let mut body = Graph::new();
    let mut library = Graph::new();
    body.add(Node::placeholder("x", DType::F32));
    body.add(Node::new("y", "Neg", &["x"]).attr("T", DType::F32));
    library.add_function("negate", body, &["x"], &["y"])?;
    eager.define(library)?;
    let device = format!("/task:{peer}");
    let op = Op::new("Neg").device(&device);
    let function = eager.instantiate(&Op::new("negate").device(&device))?;
    sweep(&|case: Case<'_>| {
        let timing = case.time(Pace::of(1), |number, _| {
            let mut x = world.zeros::<f32>([case.bytes / 4])?;
            x.as_mut_slice().iter_mut().zip(number..).for_each(|(it, value)| *it = value as f32);
            let x = Handle::from(x.freeze());
            let call = if is_function { function.start(&[&x]) } else { eager.start(&op, &[&x]) }?;
            let y = call.outputs()[0].tensor()?;
            call.wait()?;
            let expected = (number..).take(case.bytes / 4).map(|value| -(value as f32));
            ensure!(
                y.as_slice::<f32>()?.iter().copied().eq(expected),
                Internal,
                "a call gave the wrong result"
            );
            Ok(())
        });
        timing.map(Some)
    })?;
    server.stop()
}
