//! The fuzz target for messages between the master and its workers.

use serde::Serialize;
use tensorlane_base::{Report, error};
use tensorlane_debugger::DebugOp;
use tensorlane_graph::{PartialShape, TypeCode};
use tensorlane_rendezvous_rdma::StepId;
use tensorlane_tensor::{DType, Heap, Tensor};

use crate::crossing::{flatten, unpack_variant};
use crate::protocol::{
    self, ArgumentTransfer, Arrival, Call, CallOutcome, MASTER, NewStep, Probe, ProbeReport,
    Request, SessionInfo, Source, Tap,
};
use crate::value::{List, Optional, Value};

const REQUEST: u8 = 0;
const OUTCOME: u8 = 1;
const PROBE_REPORT: u8 = 2;
const VARIANT: u8 = 3;

/// Parses `bytes` as one byte for the message kind and then the message. Returns whether it is
/// valid.
pub fn check(bytes: &[u8]) -> bool {
    let Some((kind, bytes)) = bytes.split_first() else { return false };
    let message = Tensor::from_slice([bytes.len()], bytes).expect("the shape fits");
    match kind % 4 {
        REQUEST => protocol::parse::<Request<'_>>(MASTER, &message).is_ok(),
        OUTCOME => protocol::parse::<CallOutcome>(1, &message).is_ok(),
        PROBE_REPORT => protocol::parse::<Option<ProbeReport>>(1, &message).is_ok(),
        _ => unpack_variant(&message, &Heap).is_ok(),
    }
}

fn seed(kind: u8, message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, vec![kind]).expect("our messages serialise")
}

fn step_id(number: u8) -> StepId {
    postcard::from_bytes(&[number]).expect("an id is a number")
}

/// One seed for each request and reply, and some nested variants.
pub fn seeds() -> Vec<Vec<u8>> {
    let step = step_id(9);
    let new_step = || NewStep { step, open: vec![step_id(4), step_id(7)] };
    let session_info =
        SessionInfo { session: 1, is_isolated: false, job: "worker".into(), device_index: 1 };
    let tap = Tap { node: 2, slot: 0, op: DebugOp::NanCount, is_gated: true };
    let probe = Probe { trace: true, check_numerics: true, taps: vec![tap] };
    let requests = [
        Request::Register {
            new_step: new_step(),
            program: 2,
            session_info,
            incarnation: u64::MAX,
            slack: vec![0, 500],
            graph: b"\n\x09\n\x01a\x12\x04NoOp",
        },
        Request::Run { new_step: new_step(), program: 2, probe: None },
        Request::Run { new_step: new_step(), program: 2, probe: Some(probe.into()) },
        Request::Call(Call {
            step,
            program: 2,
            reply_step: step_id(1),
            sources: vec![Source::Held((step_id(7), 0)), Source::From(2)],
            others: vec![2],
            origin: ("src/main.rs", 41),
        }),
        Request::SendResult((step, 0), ArgumentTransfer { peer: 2, step, place: 1 }),
        Request::Drop(vec![(step, 0), (step, 1)]),
        Request::Retire(new_step()),
        Request::Clock(new_step()),
        Request::Release(2),
        Request::Close(1),
        Request::Reset(vec!["worker".into()]),
        Request::Stop,
    ];
    let mut seeds = Vec::from_iter(requests.iter().map(|request| seed(REQUEST, request)));

    let failure = Report::from(&error!(OutOfRange, "the queue is closed").caused_by(1));
    for shapes in [Ok(vec![vec![], vec![2, 300]]), Err(failure)] {
        seeds.push(seed(OUTCOME, &CallOutcome { step, shapes }));
    }
    let arrivals = vec![Arrival { edge: 0, bytes: 4096, transport: "shm".into() }];
    seeds.push(seed(PROBE_REPORT, &Some(ProbeReport { arrivals, ..ProbeReport::default() })));

    let mut list = List::new(TypeCode::from(DType::I32), PartialShape::default());
    for item in [Value::scalar(1), Value::Dead] {
        list.push(item).expect("the list has room");
    }
    let list = Value::List(list.into());
    let optionals = [None, Some(vec![list.clone(), Value::scalar(0.5f32)])].map(Optional::of);
    for value in optionals.into_iter().flatten().chain([list]) {
        let mut parts = Vec::new();
        flatten(&value, &mut parts).expect("it holds no handle");
        seeds.push(seed(VARIANT, &parts));
    }
    seeds
}
