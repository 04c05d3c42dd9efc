//! Functions, on one device and on several.

use ErrorKind::*;

use super::*;
use crate::serving::int_node;

fn body(nodes: impl IntoIterator<Item = Node>) -> Graph {
    let mut graph = Graph::new();
    nodes.into_iter().for_each(|node| _ = graph.add(node));
    graph
}

fn x() -> Node {
    Node::placeholder("x", DType::I32)
}

#[test]
fn a_remote_function_is_sent_once_without_what_it_does_not_reach() {
    with_figures(3, |world, eager| {
        let ballast =
            |name| Node::constant(name, &Tensor::from_slice([MIB / 4], &vec![1; MIB / 4]).unwrap());
        let mut inner = Graph::new();
        inner.add_function(
            "shift",
            body([x(), ballast("b"), int_node("y", "AddV2", &["x", "b"])]),
            &["x"],
            &["y"],
        )?;
        inner.add_function("unused", body([ballast("a"), ballast("b")]), &[], &["a", "b"])?;
        inner.add(x()).add(Node::new("y", "shift", &["x"])).add(int_node("n", "Neg", &["x"]));
        let mut library = Graph::new();
        library.add_function("outer", inner, &["x"], &["y", "n"])?;
        eager.define(library)?;

        let function = eager.instantiate(&on(1, "outer"))?;
        let argument = start(eager, &on(2, "Identity"), &[&int(4)]);
        for _ in 0..300 {
            let results = function.run(&[&argument])?;
            assert_eq!((results[0].shape()?, values(&results[1])), (vec![MIB / 4], vec![-4]));
        }
        assert_eq!(world.counters()["bytes_sent"] as usize / MIB, 1);
        fails(function.run(&[]), InvalidArgument, "outer: it takes 1 inputs, but was given 0");
        fails(
            function.run(&[&Tensor::scalar(1f32).into()]),
            InvalidArgument,
            "must be int32, but is float32",
        );

        let gate = Gate::new(eager, 2);
        let last = function.start(&[&gate.pending(eager)])?;
        drop(function);
        assert_eq!(figure(eager, 1, "arena.in_use") / MIB, 1);
        gate.open(eager, 1);
        assert_eq!(values(&last.wait()?[0])[0], 2);
        eventually(|| figure(eager, 1, "arena.in_use") < MIB);

        let unknown = eager.instantiate(&on(7, "outer"));
        fails(
            unknown,
            InvalidArgument,
            "the workers are /job:worker/replica:0/task:0/device:CPU:0, /job:worker/replica:0/task:1/",
        );
        fails(eager.instantiate(&on(1, "Neg")), NotFound, "no function");
        let mut again = Graph::new();
        again.add_function("outer", body([x()]), &["x"], &["x"])?;
        fails(again.add_function("outer", body([x()]), &["x"], &[]), AlreadyExists, "outer");
        fails(eager.define(again), AlreadyExists, "outer");
        Ok(())
    });
}

#[test]
fn a_function_takes_and_gives_lists_of_any_length() {
    const LIBRARY: &str = r#"library { function {
        signature {
            name: "lists"
            input_arg { name: "all" type_attr: "T" number_attr: "N" }
            input_arg { name: "others" type_list_attr: "U" }
            output_arg { name: "sum" type_attr: "T" }
            output_arg { name: "same" type_list_attr: "U" }
            attr { name: "T" } attr { name: "N" } attr { name: "U" }
        }
        node_def { name: "add" op: "AddN" input: "all"
            attr { key: "T" value { placeholder: "T" } } attr { key: "N" value { placeholder: "N" } } }
        node_def { name: "pass" op: "IdentityN" input: "others" attr { key: "T" value { placeholder: "U" } } }
        ret { key: "sum" value: "add:sum:0" }
        ret { key: "same" value: "pass:output" }
    } }"#;
    with_eager(Job::of(2), |_, _, eager| {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, LIBRARY)?;
        eager.define(Graph::load(&file)?)?;
        let two = int(2);
        let flag = Handle::from(Tensor::scalar(true));
        for count in [1, 3] {
            let op = on(1, "lists")
                .attr("T", DType::I32)
                .attr("N", count as i64)
                .attr("U", [DType::Bool, DType::I32]);
            let results =
                eager.instantiate(&op)?.run(&[vec![&two; count], vec![&flag, &two]].concat())?;
            let tensors = results.iter().map(Handle::tensor).collect::<Result<Vec<_>>>()?;
            assert_eq!(
                tensors,
                [Tensor::scalar(2 * count as i32), Tensor::scalar(true), Tensor::scalar(2)]
            );
        }
        fails(eager.instantiate(&on(1, "lists")), InvalidArgument, "'T'");
        Ok(())
    });
}

#[test]
fn a_function_on_several_devices_reads_packed_handles() {
    with_eager(Job::of(3), |_, _, eager| {
        let mut nodes = vec![x(), Node::resource_placeholder("v")];
        for task in [1, 2] {
            let [add, now] = ["add", "now"].map(|it| format!("{it}{task}"));
            let both = [
                Node::new(&add, "AssignAddVariableOp", &["v", "x"]),
                Node::new(&now, "ReadVariableOp", &["v"]).after(&add),
            ];
            nodes.extend(
                both.map(|it| it.attr("dtype", DType::I32).device(&format!("/task:{task}"))),
            );
        }
        nodes.push(int_node("sum", "AddV2", &["now1", "now2"]).device("/task:2"));
        let mut library = Graph::new();
        library.add_function("step", body(nodes), &["v", "x"], &["now1", "sum"])?;
        eager.define(library)?;

        let pack = |parts: [Handle; 2]| Handle::pack(&parts.each_ref());
        let variables = pack([variable(eager, 1, 10), variable(eager, 2, 200)])?;
        let xs =
            pack([1, 2].map(|task| start(eager, &on(task, "Identity"), &[&int(task as i32)])))?;
        let found = |op: Op, x: &Handle| {
            let results = eager.run(&op, &[&variables, x])?;
            Result::<_>::Ok(Vec::from_iter(results.iter().map(|it| (it.device(), values(it)[0]))))
        };
        assert_eq!(found(Op::new("step"), &xs)?, [(device(1), 11), (device(2), 213)]);
        assert_eq!(
            found(Op::new("step").outputs_here(), &xs)?,
            [(device(0), 12), (device(0), 216)]
        );
        assert_eq!(found(Op::new("step"), &int(1000))?, [(device(1), 1012), (device(2), 2216)]);

        let instance = eager.instantiate(&on(1, "step"))?;
        fails(instance.run(&[&variables, &xs]), InvalidArgument, "input 0 is packed");
        let short = Handle::pack(&[&xs.parts()[0]])?;
        fails(
            found(Op::new("step"), &short),
            InvalidArgument,
            "input 1: it is packed, and has no part on rank 2",
        );
        fails(
            pack([xs.parts().remove(0), xs.parts().remove(0)]),
            InvalidArgument,
            "two parts are on rank 1",
        );
        fails(
            pack([xs.parts().remove(0), variables.parts().remove(1)]),
            InvalidArgument,
            "resource",
        );
        fails(xs.tensor(), InvalidArgument, "packed");
        Ok(())
    });
}

#[test]
fn a_remote_call_runs_where_its_target_says() {
    Job::of(3).run(|world| {
        let rank = world.rank() as i32;
        let number = [tensorlane::OpType::Is(DType::I32)];
        tensorlane::register_op("OwnRank", &[], &number, move |_| Ok(vec![Tensor::scalar(rank)]))?;
        serve(world, |_, server, eager| {
            let mut graph = body([x(), Node::placeholder("target", DType::String)]);
            let function = body([
                x(),
                Node::new("rank", "OwnRank", &[]),
                int_node("y", "AddV2", &["x", "rank"]),
            ]);
            graph.add_function("add_rank", function, &["x"], &["y"])?;
            let target = |name: &str| Tensor::from_strings([], &[name]).unwrap();
            graph.add(Node::constant("two", &target("/job:worker/task:2")));
            let attrs = [
                ("f", Attr::function("add_rank")),
                ("Tin", [DType::I32].into()),
                ("Tout", [DType::I32].into()),
            ];
            for (name, target) in [("fed", "target"), ("fixed", "two")] {
                let call = Node::new(name, "RemoteCall", &[target, "x"]).device("/task:1");
                graph
                    .add(attrs.iter().fold(call, |it, (name, value)| it.attr(name, value.clone())));
            }
            eager.define(graph.clone())?;
            let session = server.session(graph, &Default::default())?;
            let ten = Tensor::scalar(10);
            let run = |name| {
                session.run(&[("x", &ten), ("target", &target(name))], &["fed", "fixed"], &[])
            };
            for (name, sum) in [("/task:0", 10), ("/task:2", 12), ("/cpu:0", 11)] {
                assert_eq!(run(name)?, [sum, 12].map(Tensor::scalar));
            }
            fails(
                run("/job:ps"),
                InvalidArgument,
                "there is no device '/job:ps'; the workers are /job:worker",
            );
            let call = attrs
                .into_iter()
                .fold(Op::new("RemoteCall"), |it, (name, value)| it.attr(name, value));
            assert_eq!(values(&start(eager, &call, &[&target("/task:2").into(), &int(1)])), [3]);
            Ok(())
        })
    });
}
