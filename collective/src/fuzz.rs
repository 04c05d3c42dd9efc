//! A member whose peers open a call with anything at all.

use tensorlane_base::Result;
use tensorlane_tensor::{Buffer, BufferMut, DType, Heap};

use crate::call::{Call, Kind, Reduce, Signature};
use crate::layout::Layout;
use crate::opening::{Openings, agree, split};

const MEMBERS: usize = 4;
const KINDS: [Kind; 5] =
    [Kind::Barrier, Kind::AllReduce, Kind::Reduce, Kind::AllGather, Kind::Broadcast];

fn layout() -> Layout {
    Layout {
        ranks: (0..MEMBERS).collect(),
        me: 0,
        others: (1..MEMBERS).collect(),
        hosts: vec![(0..MEMBERS).collect()],
        host_of: vec![0; MEMBERS],
        hash: 7,
    }
}

/// This member's own call.
fn call(kind: u8, elements: u8) -> Call {
    let kind = KINDS[usize::from(kind) % KINDS.len()];
    let reduce = matches!(kind, Kind::AllReduce | Kind::Reduce).then_some(Reduce::Sum);
    Call { kind, reduce, dtype: DType::F32, len: elements.into(), root: 1 }
}

/// `bytes` are this member's kind of call and count of elements, how many payloads rank 1 passes on,
/// and rank 1's message. With none passed on it is a greeting. Says whether it was taken.
pub fn check(bytes: &[u8]) -> bool {
    let [kind, elements, relayed, message @ ..] = bytes else { return false };
    receive_openings(call(*kind, *elements), usize::from(*relayed) % MEMBERS, message).is_ok()
}

fn receive_openings(call: Call, relayed: usize, message: &[u8]) -> Result<()> {
    let layout = layout();
    let ours = call.sign(layout.hash, 0);
    let len = call.bytes();
    agree((0, ours), 1, message)?;
    let sent = &message[Signature::LEN..];
    if relayed == 0 {
        let mut openings = Openings::default();
        openings.open(&layout, len, ours, &vec![0xaa; len]);
        openings.store(1, len, 1, message)?;
        assert_eq!(openings.payload(1, len), sent);
        assert!(openings.payload(0, len).iter().all(|&byte| byte == 0xaa));
    } else {
        let mut payloads = vec![Buffer::default(); MEMBERS];
        let body = BufferMut::copy_of(&Heap, message)?.freeze();
        split((1, &body), Signature::LEN, (1..=relayed).map(|it| (it, len)), &mut payloads)?;
        assert!(payloads.iter().flat_map(|it| it.iter()).eq(sent));
    }
    Ok(())
}

/// Each kind of call, at a few sizes, as a greeting and as a bruck.
pub fn seeds() -> Vec<Vec<u8>> {
    let layout = layout();
    let mut seeds = Vec::new();
    for kind in 0..KINDS.len() as u8 {
        for (elements, relayed) in [(0, 0), (1, 0), (200, 0), (1, 1), (5, 3)] {
            let call = call(kind, elements);
            let payloads = vec![elements; call.bytes() * usize::from(relayed).max(1)];
            let mut openings = Openings::default();
            let message =
                openings.open(&layout, payloads.len(), call.sign(layout.hash, 0), &payloads);
            seeds.push([&[kind, elements, relayed], message].concat());
        }
    }
    seeds
}
