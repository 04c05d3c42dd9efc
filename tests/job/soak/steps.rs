//! Steps of graphs that are strewn over a phase's members.

use fastrand::Rng;
use tensorlane::{DType, Graph, Node, Server};

use super::phase::{Shift, spread, timeout};

const SESSIONS: usize = 5;
const STEPS: usize = 6;
const NODES: usize = 8;

/// Each node is the sum of two before it. Gives the graph, and how many times the feed its last node is.
fn sums(members: &[usize], rng: &mut Rng) -> (Graph, i32) {
    let mut graph = Graph::new();
    let mut factors = vec![1];
    graph.add(Node::placeholder("n0", DType::I32));
    for n in 1..=NODES {
        let other = rng.usize(..n);
        let task = rng.choice(members).unwrap();
        let inputs = [n - 1, other].map(|it| format!("n{it}"));
        let node = Node::new(&format!("n{n}"), "AddV2", &[&inputs[0], &inputs[1]]);
        graph.add(node.attr("T", DType::I32).device(&format!("/task:{task}")));
        factors.push(factors[n - 1] + factors[other]);
    }
    (graph, factors[NODES])
}

pub fn run(shift: &Shift<'_>, server: &Server) {
    let mut rng = shift.phase.rng("steps");
    let last = format!("n{NODES}");
    for _ in 0..SESSIONS {
        let (graph, factor) = sums(&shift.phase.members, &mut rng);
        let session =
            server.session(graph, &Default::default()).unwrap().with_cancel(&shift.cancel);
        for _ in 0..STEPS {
            let first = rng.i32(-1000..1000);
            let len = spread(&mut rng, 19);
            let values = Vec::from_iter((first..).take(len));
            let timeout = timeout(&mut rng);
            let feed = shift.world.tensor([len], &values).unwrap();
            match session.with_timeout(timeout).run(&[("n0", &feed)], &[&last], &[]) {
                Ok(fetches) => {
                    let got = fetches[0].as_slice::<i32>().unwrap();
                    let want = values.iter();
                    assert!(got.iter().copied().eq(want.map(|it| it * factor)), "wrong bytes");
                    shift.count("steps");
                }
                Err(error) if shift.is_given_up(&error, timeout) => {}
                Err(error) => shift.excuse(&error),
            }
        }
    }
}
