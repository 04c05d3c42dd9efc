//! Graphs with nodes on GPUs, against the same graphs on CPUs.

use ErrorKind::*;
use tensorlane::{Attr, DType, Graph, Node, Server, Session, SessionOptions};

use super::kernels::agree;
use super::*;
use crate::serving::lead_on_rank_0;

fn op(name: &str, op: &str, inputs: &[&str], device: &str) -> Node {
    Node::new(name, op, inputs).attr("T", DType::F32).attr("dtype", DType::F32).device(device)
}

fn waves(dims: &[usize]) -> Tensor {
    let values = (0..dims.iter().product()).map(|at: usize| (at as f32 * 0.7).sin());
    Tensor::from_slice(dims, &Vec::from_iter(values)).unwrap()
}

fn lead(job: Job, main: impl FnOnce(&World, &Server) -> Result<()>) {
    job.run(|world| lead_on_rank_0(&world, |server| main(&world, server)));
}

/// Checks that `run` gives the same on both kinds of device. `build` gets that of each task.
fn compare(
    server: &Server,
    build: impl Fn(&mut Graph, &str, &str),
    run: impl Fn(&Session) -> Result<Vec<Tensor>>,
) -> Result<()> {
    let on = |kind: &str| {
        let mut graph = Graph::new();
        build(&mut graph, &format!("/task:0/{kind}:0"), &format!("/task:1/{kind}:0"));
        let mut options = SessionOptions::default();
        options.isolated = true;
        options.soft_placement = true;
        run(&server.session(graph, &options)?)
    };
    for (at, (got, want)) in on("gpu")?.iter().zip(on("cpu")?).enumerate() {
        assert!(
            agree(got, &want),
            "result {at}: {:?}, not {:?}",
            got.as_slice::<f32>(),
            want.as_slice::<f32>()
        );
    }
    Ok(())
}

/// The weights are on one GPU and the data on another. `Atan` and `ResourceApplyMomentum` fall back.
fn train(world: &World, server: &Server) -> Result<()> {
    let build = |graph: &mut Graph, first: &str, second: &str| {
        graph.add_variable("w", &waves(&[300, 4]), second).add_variable(
            "v",
            &waves(&[300, 4]),
            second,
        );
        for node in [
            Node::placeholder("x", DType::F32),
            Node::constant("rate", &Tensor::scalar(0.001f32)).device(second),
            Node::constant("both", &Tensor::from_slice([2], &[0, 1]).unwrap()).device(first),
            op("y", "MatMul", &["x", "w/read"], first),
            op("bent", "Atan", &["y"], first),
            op("error", "Tanh", &["bent"], first),
            op("loss", "Mean", &["error", "both"], first),
            op("slope", "MatMul", &["x", "error"], first).attr("transpose_a", true),
            op("descend", "ResourceApplyGradientDescent", &["w", "rate", "slope"], ""),
            op("roll", "ResourceApplyMomentum", &["w", "v", "rate", "slope", "rate"], ""),
        ] {
            graph.add(node);
        }
    };
    compare(server, build, |session| {
        session.run(&[], &[], &["w/init", "v/init"])?;
        let step =
            |target| session.run(&[("x", &waves(&[5, 300]))], &["loss", "w/read"], &[target]);
        let steps = ["descend", "descend", "roll", "descend", "descend"].map(step);
        Ok(steps.into_iter().collect::<Result<Vec<_>>>()?.concat())
    })?;
    let reads = world
        .counters()
        .into_iter()
        .filter(|it| it.0.starts_with("gpu.") && it.0.ends_with("_reads"));
    // The weights are on the host for one step, after the op that a GPU lacks.
    assert_eq!(reads.map(|it| it.1).sum::<u64>(), 4);
    Ok(())
}

#[test]
fn training_across_two_gpus_matches_the_cpu() {
    lead(with_gpus(2), train);
}

#[test]
fn so_it_does_over_tcp() {
    lead(with_gpus(2).over(Transport::Tcp), train);
}

#[test]
fn loops_branches_and_references_carry_gpu_tensors() {
    let build = |graph: &mut Graph, first: &str, second: &str| {
        let enter = |name, input, is_constant: bool| {
            op(name, "Enter", &[input], first)
                .attr("frame_name", "loop")
                .attr("is_constant", is_constant)
        };
        for node in [
            Node::constant("start", &Tensor::scalar(1f32)).device(first),
            Node::constant("end", &Tensor::scalar(100f32)),
            enter("enter", "start", false),
            enter("limit", "end", true),
            op("merge", "Merge", &["enter", "next"], first).attr("N", 2),
            op("less", "Less", &["merge", "limit"], first),
            Node::new("again", "LoopCond", &["less"]).device(first),
            op("switch", "Switch", &["merge", "again"], first),
            op("twice", "AddV2", &["switch:1", "switch:1"], second),
            op("next", "NextIteration", &["twice"], first),
            op("exit", "Exit", &["switch"], first),
            op("total", "VariableV2", &[], second).attr("shape", Attr::shape(&[])),
            op("init", "Assign", &["total", "start"], second),
            op("add", "AssignAdd", &["total", "exit"], second),
            op("late", "Neg", &["total"], second).after("add"),
        ] {
            graph.add(node);
        }
    };
    lead(with_gpus(2), |_, server| {
        compare(server, build, |session| {
            session.run(&[], &[], &["init"])?;
            let results = session.run(&[], &["exit", "add", "late"], &[])?;
            assert_eq!(results, [128f32, 129.0, -129.0].map(Tensor::scalar));
            Ok(results)
        })
    });
}

#[test]
fn long_folds_and_odd_broadcasts_match_the_cpu() {
    let build = |graph: &mut Graph, first: &str, _: &str| {
        let axes = |name, axes: &[i32]| {
            Node::constant(name, &Tensor::from_slice([axes.len()], axes).unwrap())
        };
        for node in [
            Node::constant("x", &waves(&[70, 3, 5000])),
            Node::constant("y", &waves(&[2, 1, 3, 1, 2, 1])),
            Node::constant("z", &waves(&[4, 1, 5, 1, 2])),
            axes("ends", &[0, -1]),
            axes("last", &[2]),
            op("mean", "Mean", &["x", "ends"], first),
            op("max", "Max", &["x", "last"], first),
            op("soft", "LogSoftmax", &["x"], first),
            op("product", "Mul", &["y", "z"], first),
            op("outer", "BatchMatMulV2", &["y", "z"], first),
        ] {
            graph.add(node);
        }
    };
    let fetches = ["mean", "max", "soft", "product", "outer"];
    lead(with_gpus(2), |_, server| compare(server, build, |it| it.run(&[], &fetches, &[])));
}

#[test]
fn without_soft_placement_what_a_gpu_lacks_is_an_error() {
    lead(with_gpus(1), |_, server| {
        let mut graph = Graph::new();
        graph.add(Node::constant("x", &waves(&[2])).device("/gpu:0"));
        graph.add(op("atan", "Atan", &["x"], "/gpu:0")).add(op("neg", "Neg", &["x"], "/gpu:1"));
        let session = server.session(graph, &Default::default())?;
        fails(
            session.run(&[], &["atan"], &[]),
            InvalidArgument,
            "'atan' (Atan) asks for a GPU, which has no kernel",
        );
        fails(session.run(&[], &["neg"], &[]), InvalidArgument, "task:0/device:GPU:0");
        assert_eq!(session.run(&[], &["x"], &[])?, [waves(&[2])]);
        Ok(())
    });
}
