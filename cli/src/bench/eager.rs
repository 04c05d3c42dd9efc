//! The benchmarks of eager calls: a tensor goes to rank 1, is negated there, and is read back.

use tensorlane::{DType, Graph, Handle, Node, Op, Server, World};
use tensorlane_base::{Result, ensure};

use super::case::Case;

/// Times the negation as a remote function if `is_function`, and otherwise as an op.
pub fn run(world: &World, cases: &[Case], is_function: bool) -> Result<Vec<Vec<f64>>> {
    let server = Server::start(world, &Default::default())?;
    if world.rank() != 0 {
        return server.join().map(|()| Vec::new());
    }
    let eager = server.eager()?;
    let mut body = Graph::new();
    let mut library = Graph::new();
    body.add(Node::placeholder("x", DType::F32));
    body.add(Node::new("y", "Neg", &["x"]).attr("T", DType::F32));
    library.add_function("negate", body, &["x"], &["y"])?;
    eager.define(library)?;
    let op = Op::new("Neg").device("/task:1");
    let function = eager.instantiate(&Op::new("negate").device("/task:1"))?;
    let time = |case: &Case| {
        case.time(1, |number, clock| {
            let mut x = world.zeros::<f32>([case.bytes / 4])?;
            x.as_mut_slice().iter_mut().zip(number..).for_each(|(it, value)| *it = value as f32);
            clock();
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
        })
    };
    let times = cases.iter().map(time).collect::<Result<_>>()?;
    server.stop().map(|()| times)
}
