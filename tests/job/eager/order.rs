//! Program order among the calls that use one queue or one variable.

use tensorlane::OpType;

use super::*;

fn queue_of(capacity: i64) -> Op {
    on(1, "FIFOQueueV2").attr("component_types", [DType::I32]).attr("capacity", capacity)
}

fn shared(name: &str) -> Op {
    let op = on(1, "VarHandleOp").attr("dtype", DType::I32).attr("shape", Attr::shape(&[]));
    op.attr("shared_name", name)
}

/// Starts a call that gives no result.
#[track_caller]
fn post(eager: &Eager, op: &str, inputs: &[&Handle]) {
    let _ = eager.start(&Op::new(op), inputs).unwrap();
}

fn take(eager: &Eager, queue: &Handle) -> Handle {
    start(eager, &Gate::take(), &[queue])
}

fn size(eager: &Eager, queue: &Handle) -> Handle {
    start(eager, &Op::new("QueueSizeV2"), &[queue])
}

fn dequeue_node(name: &str, queue: &str) -> Node {
    Node::new(name, "QueueDequeueV2", &[queue]).attr("component_types", [DType::I32])
}

fn enqueue_node(name: &str, queue: &str, value: &str) -> Node {
    Node::new(name, "QueueEnqueueV2", &[queue, value]).attr("Tcomponents", [DType::I32])
}

/// Defines a function whose inputs are all handles.
fn define(eager: &Eager, name: &str, inputs: &[&str], nodes: Vec<Node>, outputs: &[&str]) {
    let mut body = Graph::new();
    for node in inputs.iter().map(|it| Node::resource_placeholder(it)).chain(nodes) {
        body.add(node);
    }
    let mut library = Graph::new();
    library.add_function(name, body, inputs, outputs).unwrap();
    eager.define(library).unwrap();
}

#[test]
fn a_late_input_does_not_let_later_calls_on_its_queue_pass() {
    with_eager(Job::of(3), |_, _, eager| {
        let gate = Gate::new(eager, 2);
        let named = queue_of(-1).attr("shared_name", "q");
        let [one, other] = [(); 2].map(|()| start(eager, &named, &[]));
        let first = take(eager, &one);
        post(eager, "QueueEnqueueV2", &[&one, &gate.pending(eager)]);
        post(eager, "QueueEnqueueV2", &[&other, &int(2)]);
        post(eager, "QueueEnqueueV2", &[&one, &int(3)]);
        let left = size(eager, &other);
        post(eager, "QueueCloseV2", &[&other]);
        let rest = [take(eager, &other), take(eager, &one)];
        // Rank 1 has had all of those once it has run this.
        eager.run(&on(1, "Neg"), &[&int(0)])?;
        gate.open(eager, 1);
        assert_eq!([&first, &rest[0], &rest[1], &left].map(values), [[1], [2], [3], [2]]);
        eager.finish()
    });
}

#[test]
fn a_call_that_waits_in_a_queue_lets_the_other_end_be_used() {
    with_eager(Job::of(2), |_, _, eager| {
        let queue = start(eager, &queue_of(1), &[]);
        let early = [take(eager, &queue), take(eager, &queue)];
        assert_eq!(values(&size(eager, &queue)), [0]);
        (1..=5).for_each(|value| post(eager, "QueueEnqueueV2", &[&queue, &int(value)]));
        assert_eq!(values(&size(eager, &queue)), [1]);
        eager.run(&Op::new("QueueCloseV2"), &[&queue])?;
        let all = early.into_iter().chain((0..3).map(|_| take(eager, &queue)));
        assert!(all.flat_map(|it| values(&it)).eq(1..=5));
        eager.finish()
    });
}

#[test]
fn functions_keep_their_order_on_queues_without_holding_up_what_they_wait_for() {
    with_eager(Job::of(2), |_, _, eager| {
        let nodes = vec![
            dequeue_node("a", "from"),
            dequeue_node("b", "from").after("a"),
            enqueue_node("first", "to", "a"),
            enqueue_node("second", "to", "b").after("first"),
        ];
        define(eager, "move_two", &["from", "to"], nodes, &[]);
        let [from, to] = [-1, 5].map(|capacity| start(eager, &queue_of(capacity), &[]));
        post(eager, "move_two", &[&from, &to]);
        post(eager, "move_two", &[&from, &to]);
        let after = take(eager, &from);
        post(eager, "QueueEnqueueV2", &[&to, &int(0)]);
        assert_eq!(values(&size(eager, &from)), [0]);
        for value in 1..=5 {
            eager.run(&Op::new("QueueEnqueueV2"), &[&from, &int(value)])?;
        }
        assert_eq!(values(&after), [5]);
        assert_eq!([(); 5].map(|()| values(&take(eager, &to))[0]), [1, 2, 3, 4, 0]);

        // A close that cancels enqueues reaches a function that is stuck in one.
        let full = start(eager, &queue_of(1), &[]);
        (1..=2).for_each(|value| post(eager, "QueueEnqueueV2", &[&from, &int(value)]));
        let stuck = eager.start(&Op::new("move_two"), &[&from, &full])?;
        eager.run(&Op::new("QueueCloseV2").attr("cancel_pending_enqueues", true), &[&full])?;
        fails(stuck.wait(), ErrorKind::Cancelled, "is closed");
        Ok(())
    });
}

#[test]
fn a_function_that_waits_in_a_queue_keeps_the_place_of_calls_on_the_handle_that_it_returns() {
    with_eager(Job::of(2), |_, _, eager| {
        define(eager, "pop", &["q"], vec![dequeue_node("a", "q")], &["a", "q"]);
        let queue = start(eager, &queue_of(-1), &[]);
        let call = eager.start(&Op::new("pop"), &[&queue])?;
        let later = [take(eager, &call.outputs()[1]), take(eager, &queue)];
        assert_eq!(values(&size(eager, &queue)), [0]);
        (1..=3).for_each(|value| post(eager, "QueueEnqueueV2", &[&queue, &int(value)]));
        assert_eq!([&call.outputs()[0], &later[0], &later[1]].map(values), [[1], [2], [3]]);

        let nodes = vec![dequeue_node("a", "from"), enqueue_node("put", "to", "a")];
        define(eager, "move_one", &["to", "from"], nodes, &["to"]);
        let full = start(eager, &queue_of(1), &[]);
        post(eager, "QueueEnqueueV2", &[&full, &int(1)]);
        post(eager, "QueueEnqueueV2", &[&queue, &int(2)]);
        let same = start(eager, &Op::new("move_one"), &[&full, &queue]);
        post(eager, "QueueEnqueueV2", &[&same, &int(3)]);
        post(eager, "QueueEnqueueV2", &[&full, &int(4)]);
        assert_eq!(values(&size(eager, &full)), [1]);
        assert_eq!([(); 4].map(|()| values(&take(eager, &full))[0]), [1, 2, 3, 4]);
        eager.finish()
    });
}

#[test]
fn calls_on_one_variable_keep_their_order_however_they_reach_it() {
    with_eager(Job::of(3), |_, server, eager| {
        let by_name = Node::new("v", "VarHandleOp", &[]).attr("shared_name", "v");
        let read_it = Node::new("read", "ReadVariableOp", &["v"]).attr("dtype", DType::I32);
        define(eager, "by_name", &[], vec![by_name, read_it], &["read"]);
        define(eager, "late", &["v", "gate"], vec![dequeue_node("wait", "gate")], &["v"]);
        let gate = Gate::new(eager, 2);
        let near_gate = Gate::new(eager, 1);
        let other_context = server.eager()?;

        let first = start(eager, &shared("v"), &[]);
        post(eager, "AssignVariableOp", &[&first, &int(0)]);
        post(eager, "AssignVariableOp", &[&first, &gate.pending(eager)]);
        // Making another handle does not wait for those calls.
        let second = eager.run(&shared("v"), &[])?.remove(0);
        let copy = eager.run(&Op::new("Identity"), &[&first])?.remove(0);
        let mut reads = vec![read(eager, &second), read(eager, &copy)];
        reads.push(start(eager, &on(1, "by_name"), &[]));
        reads.push(read(&other_context, &start(&other_context, &shared("v"), &[])));

        let late = start(eager, &Op::new("late"), &[&second, &near_gate.queue]);
        post(eager, "AssignAddVariableOp", &[&late, &int(10)]);
        reads.push(read(eager, &first));
        assert_eq!(values(&read(eager, &variable(eager, 1, 7))), [7]);
        gate.open(eager, 1);
        assert_eq!(values(&reads[3]), [1]);
        near_gate.open(eager, 0);
        assert_eq!(Vec::from_iter(reads.iter().flat_map(values)), [1, 1, 1, 1, 11]);
        eager.finish()
    });
}

#[test]
fn a_misspelt_attribute_is_refused_with_the_likely_one() {
    Job::of(2).run(|world| {
        let int32 = [OpType::Is(DType::I32)];
        tensorlane::register_op("Stepped", &[], &int32, |run| {
            Ok(vec![Tensor::scalar(run.int("step").unwrap_or(1) as i32)])
        })?;
        serve(world, |_, _, eager| {
            let x = &Handle::from(Tensor::from_slice([1, 2], &[1f32, 2.0])?);
            let refused = |op: Op, inputs: &[&Handle], words| {
                fails(eager.run(&op, inputs), ErrorKind::InvalidArgument, words);
            };
            let product = |name| on(1, "MatMul").attr(name, true);
            refused(product("transpos_b"), &[x, x], "'transpos_b'; did you mean 'transpose_b'?");
            refused(
                product("fast"),
                &[x, x],
                "no attribute 'fast'; it takes transpose_a, transpose_b",
            );
            refused(on(1, "Sum").attr("keepdims", true), &[x, &int(0)], "mean 'keep_dims'?");
            refused(shared("v").attr("sharedName", "v"), &[], "mean 'shared_name'?");
            refused(on(1, "Stepped").attr("steps", 2), &[], "'steps'; did you mean 'step'?");
            define(eager, "same", &["v"], Vec::new(), &["v"]);
            let function = eager.instantiate(&Op::new("same").attr("T", DType::F32));
            fails(function, ErrorKind::InvalidArgument, "no attribute 'T'; it takes none");

            // TensorFlow defines the first, though it changes nothing here, and allows the second.
            let allowed = product("transpose_b").attr("grad_a", false).attr("_note", "mine");
            assert_eq!(eager.run(&allowed, &[x, x])?[0].shape()?, [1, 1]);
            let stepped = on(1, "Stepped").attr("step", 2).attr("steps", 3);
            assert_eq!(values(&start(eager, &stepped, &[])), [2]);
            eager.finish()
        })
    });
}
