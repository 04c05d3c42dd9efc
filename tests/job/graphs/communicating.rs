//! Collective ops, loops and variables, whose messages every transport must carry.

use std::thread;

use super::*;

fn run(session: &Session, x: &Tensor, fetches: &[String]) -> Result<Vec<Tensor>> {
    let signature = Signature { feeds: vec!["x".into()], fetches: fetches.into(), targets: vec![] };
    let prepared = session.prepare(&signature, &[], Wait::FOREVER)?;
    Ok(session.run(&prepared, vec![x.clone()], None, Wait::FOREVER)?.fetches)
}

fn ramp(len: usize, factors: &[f32]) -> Tensor {
    let values =
        factors.iter().flat_map(|factor| (0..len).map(move |it| (it % 100) as f32 * factor));
    Tensor::from_slice([len * factors.len()], &Vec::from_iter(values)).unwrap()
}

/// Task `t` has `x` times `t + 1`. Each has `sum`, `all` and, from task 1, `copy`.
fn collectives(master: &Master, group: usize, len: usize) -> Result<Session> {
    let mut nodes = vec![op("x", "Placeholder", 0, &[], "")];
    for task in 0..3 {
        let own = format!("own{task}");
        let keys = format!("group_size=i:3 group_key=i:{group} instance_key=i");
        nodes.push(op(&own, "AddN", task, &vec!["x"; task + 1], &format!("N=i:{}", task + 1)));
        let how = "merge_op=s:'Add' final_op=s:'Id'";
        nodes.push(op(
            &format!("sum{task}"),
            "CollectiveReduce",
            task,
            &[&own],
            &format!("{keys}:1 {how}"),
        ));
        nodes.push(op(
            &format!("all{task}"),
            "CollectiveGather",
            task,
            &[&own],
            &format!("{keys}:2"),
        ));
        let copy = format!("copy{task}");
        let attrs = format!("{keys}:3 shape=shape{{dim{{size:{len}}}}}");
        nodes.push(match task {
            1 => op(&copy, "CollectiveBcastSend", task, &[&own], &attrs),
            _ => op(&copy, "CollectiveBcastRecv", task, &[], &attrs),
        });
    }
    master.session(parse_graph(&nodes.concat())?, Default::default())
}

fn check_collectives(session: &Session, len: usize, tasks: &[usize]) -> Result<()> {
    let fetches =
        tasks.iter().flat_map(|task| ["sum", "all", "copy"].map(|it| format!("{it}{task}")));
    let want = [ramp(len, &[6.0]), ramp(len, &[1.0, 2.0, 3.0]), ramp(len, &[2.0])];
    assert!(
        run(session, &ramp(len, &[1.0]), &Vec::from_iter(fetches))?
            .chunks(3)
            .all(|got| got == want)
    );
    Ok(())
}

fn in_steps_of_their_own(session: &Session, len: usize) -> [Result<()>; 3] {
    thread::scope(|scope| {
        [0, 1, 2]
            .map(|task| scope.spawn(move || check_collectives(session, len, &[task])))
            .map(|it| it.join().unwrap())
    })
}

#[test]
fn collective_ops_meet_within_a_step_and_across_steps() {
    let job = cluster(Job::of(3).with("CHECK_MEMORY", 1), |master, _| {
        for (group, len) in [0, 5, 200_000].into_iter().enumerate() {
            let session = collectives(master, group, len)?;
            check_collectives(&session, len, &[0, 1, 2])?;
            in_steps_of_their_own(&session, len).into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    });
    job.finish();
}

#[test]
fn collective_ops_name_a_member_that_dies() {
    let mut job = cluster(Job::of(3), |master, _| {
        let session = collectives(master, 1, 50_000)?;
        in_steps_of_their_own(&session, 50_000).into_iter().collect::<Result<()>>()?;
        say("running");
        let mut rounds = std::iter::repeat_with(|| in_steps_of_their_own(&session, 50_000));
        for outcome in rounds.find(|it| it.iter().all(Result::is_err)).unwrap() {
            fails(outcome, Unavailable, "rank 2");
        }
        Ok(())
    });
    job.expect(0, "running");
    job.kill(2);
    job.finish();
}

/// Task 1 doubles `x` and task 2 adds it to a variable, while task 0 finds it small.
#[test]
fn a_loop_spans_three_ranks_and_leaks_nothing() {
    let job = cluster(Job::of(3).with("CHECK_MEMORY", 1), |master, _| {
        let once = "frame_name=s:'f'";
        let always = "frame_name=s:'f' is_constant=b:true";
        let number = |value| format!("value=tensor{{dtype:DT_FLOAT,float_val:{value}}}");
        let nodes = [
            op("x", "Placeholder", 0, &[], ""),
            op("v", "VarHandleOp", 2, &[], ""),
            op("reset", "AssignVariableOp", 2, &["v", "x"], ""),
            op("in", "Enter", 0, &["x", "^reset"], once),
            op("handle", "Enter", 2, &["v"], &format!("{always} T=type:DT_RESOURCE")),
            op("most", "Const", 0, &[], &number(99 << 9)),
            op("limit", "Enter", 0, &["most"], always),
            op("head", "Merge", 0, &["in", "next"], "N=i:2"),
            op("axis", "Const", 0, &["^head"], "dtype=type:DT_INT32 value=tensor{dtype:DT_INT32}"),
            op("largest", "Max", 0, &["head", "axis"], ""),
            op("small", "GreaterEqual", 0, &["limit", "largest"], ""),
            op("test", "LoopCond", 0, &["small"], ""),
            op("fork", "Switch", 0, &["head", "test"], ""),
            op("double", "AddV2", 1, &["fork:1", "fork:1"], ""),
            op("add", "AssignAddVariableOp", 2, &["handle", "double"], ""),
            op("next", "NextIteration", 0, &["double", "^add"], ""),
            op("last", "Exit", 0, &["fork"], ""),
            op("total", "ReadVariableOp", 2, &["v", "^last"], ""),
        ];
        let options = tensorlane_master::SessionOptions { isolated: true, ..Default::default() };
        let session = master.session(parse_graph(&nodes.concat())?, options)?;
        for _ in 0..3 {
            let got = run(&session, &ramp(5000, &[1.0]), &["last".into(), "total".into()])?;
            assert!(got == [ramp(5000, &[1024.0]), ramp(5000, &[2047.0])]);
        }
        Ok(())
    });
    job.finish();
}
