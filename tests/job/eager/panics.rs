//! The program's own code, which may panic wherever the runtime runs it or drops it.

use std::panic::panic_any;
use std::sync::mpsc::{self, Sender};

use tensorlane::{DebugOp, OpType, Sink};

use super::*;
use crate::serving::int_node;

/// Its drop panics, with a payload whose drop does too, and so on for ever.
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic_any(Bomb);
    }
}

/// Memory whose drop says so, and then panics.
struct Owner(Vec<i32>, Sender<()>);

impl AsMut<[i32]> for Owner {
    fn as_mut(&mut self) -> &mut [i32] {
        &mut self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.1.send(());
        panic_any(Bomb);
    }
}

#[test]
fn an_added_op_cannot_kill_a_workers_threads() {
    Job::of(2).run(|world| {
        let int32 = [OpType::Is(DType::I32)];
        tensorlane::register_op("Explode", &[], &int32, |_| panic_any(Bomb))?;
        let adopter = world.clone();
        tensorlane::register_op("Adopt", &[], &int32, move |_| {
            Ok(vec![adopter.register([1000], Owner(vec![3; 1000], mpsc::channel().0))?.freeze()])
        })?;
        serve(world, |_, _, eager| {
            for task in 0..2 {
                // More than a worker has threads for.
                for _ in 0..70 {
                    fails(eager.run(&on(task, "Explode"), &[]), ErrorKind::Internal, "it panicked");
                }
                for _ in 0..3 {
                    assert_eq!(values(&start(eager, &on(task, "Adopt"), &[])), [3; 1000]);
                }
            }
            Ok(())
        })
    });
}

#[test]
fn a_sink_cannot_leave_its_step_hanging() {
    with_eager(Job::of(2), |_, server, _| {
        let mut graph = Graph::new();
        graph.add(Node::constant("x", &Tensor::scalar(1)));
        graph.add(int_node("y", "Neg", &["x"]).device("/task:1"));
        let session = server.session(graph, &Default::default())?;
        let exploding = Sink::callback(|_| panic_any(Bomb));
        let watched = session.with_watch("y", DebugOp::Identity, &exploding);
        fails(watched.run(&[], &["y"], &[]), ErrorKind::Internal, "the callback panicked");

        // Two that panic as they drop together would abort the process.
        let (tell, dropped) = mpsc::channel();
        let mut watched = session.clone();
        for _ in 0..2 {
            let owner = Owner(Vec::new(), tell.clone());
            let sink = Sink::callback(move |_| {
                let _held = &owner;
                Ok(())
            });
            watched = watched.with_watch("y", DebugOp::Identity, &sink);
        }
        assert_eq!(watched.run(&[], &["y"], &[])?, [Tensor::scalar(-1)]);
        drop((watched, tell));
        assert_eq!(dropped.iter().count(), 2);
        assert_eq!(session.run(&[], &["y"], &[])?, [Tensor::scalar(-1)]);
        Ok(())
    });
}
