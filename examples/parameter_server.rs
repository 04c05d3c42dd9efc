//! Fits a line with a graph that rank 0 runs, and whose weights live on the last rank. From the
//! repository's root:
//!
//! ```sh
//! cargo build --release --bins --examples
//! target/release/tensorlane launch -n 2 -- target/release/examples/parameter_server
//! ```

use tensorlane::{DType, Graph, Node, Result, Server, Tensor, World};

fn model(weights_on: &str) -> Result<Graph> {
    let op = |name, op, inputs: &[&str]| Node::new(name, op, inputs).attr("T", DType::F32);
    let mut graph = Graph::new();
    graph
        .add_variable("w", &Tensor::from_slice([2, 1], &[0f32; 2])?, weights_on)
        .add(Node::placeholder("x", DType::F32))
        .add(Node::placeholder("y", DType::F32))
        .add(Node::constant("rate", &Tensor::scalar(0.05f32)))
        .add(op("guess", "MatMul", &["x", "w/read"]).device("/task:0"))
        .add(op("error", "Sub", &["guess", "y"]))
        .add(op("gradient", "MatMul", &["x", "error"]).attr("transpose_a", true))
        .add(op("train", "ResourceApplyGradientDescent", &["w", "rate", "gradient"]));
    Ok(graph)
}

fn main() -> Result<()> {
    let world = World::join()?;
    let server = Server::start(&world, &Default::default())?;
    if world.rank() == 0 {
        let graph = model(&format!("/task:{}", world.size() - 1))?;
        let session = server.session(graph, &Default::default())?;
        session.run(&[], &[], &["w/init"])?;

        let x = world.tensor([4, 2], &[0f32, 1.0, 1.0, 1.0, 2.0, 1.0, 3.0, 1.0])?;
        let y = world.tensor([4, 1], &[-1f32, 2.0, 5.0, 8.0])?;
        let train = session.callable(&["x", "y"], &[], &["train"])?;
        for _ in 0..300 {
            train.run([x.clone(), y.clone()])?;
        }

        let fetched = session.run(&[], &["w/read"], &[])?;
        let w = fetched[0].as_slice::<f32>()?;
        println!("y = {:.3} x + {:.3}", w[0], w[1]);
        server.stop()?;
    }
    server.join()?;
    world.close()
}
