//! A wire that is cut leaves what another needs to go on from there.

use tensorlane_transport::{Payload, Segment, Span};

use crate::ANY_SIZE;
use crate::harness::*;

/// Cuts both ends, each of which must end in its own time. `None` if wires of this kind do not break.
fn cut(a: &mut Node, b: &mut Node) -> Option<()> {
    if !a.provider.capabilities().can_break {
        return None;
    }
    let before = b.remains.len();
    b.provider.cut(a.rank);
    until([a, b], |[_, b]| b.remains.len() > before);
    a.provider.cut(b.rank);
    until([a, b], |[a, _]| a.remains.len() > before);
    a.forget_wires();
    b.forget_wires();
    Some(())
}

pub fn the_journal_of_a_cut_wire_has_every_message_that_did_not_arrive(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    for round in 0..4 {
        let message = |n: usize| random_bytes(n, n * 37 % 200);
        let payload = |n: usize| random_bytes(n, n % 3 * 1000);
        let send = |a: &mut Node, n| {
            let payload = Payload { bytes: &payload(n), is_needed: true };
            a.provider.send_with_payload(1, &message(n), payload)
        };
        let delivered = round * 500;
        (0..delivered).for_each(|n| until([&mut a, &mut b], |[a, _]| send(a, n)));
        // The last of these are sent to an end that has gone.
        b.provider.cut(0);
        let sent = delivered + (delivered..delivered + 20).take_while(|&n| send(&mut a, n)).count();
        if cut(&mut a, &mut b).is_none() {
            return;
        }
        let received = b.remains[round].received as usize;
        assert!(b.messages.drain(..).eq((0..received).map(|n| (0, message(n)))));
        assert_eq!(a.remains[round].sent as usize, sent);
        let kept = Vec::from_iter(a.remains[round].journal.iter().filter(|it| it.is_message));
        assert!(received + kept.len() >= sent, "{received} + {} of {sent}", kept.len());
        for (entry, n) in kept.iter().zip(sent - kept.len()..) {
            assert_eq!((entry.body, entry.payload), (&message(n)[..], &payload(n)[..]));
        }
        connect(&mut a, &mut b);
    }
}

pub fn what_was_flushed_is_delivered_though_the_wire_is_cut(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    assert!(a.provider.send(1, b"last words"));
    flush(&mut a, &mut b);
    if cut(&mut a, &mut b).is_some() {
        assert_eq!(b.messages, [(0, b"last words".to_vec())]);
    }
}

pub fn a_read_that_is_cut_off_is_finished_over_the_next_wire(make: Make) {
    const LEN: usize = 12 << 20;
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, LEN);
    for polls in [0, 2, 10] {
        let mut read = read_of(7, b.buffer(LEN), span);
        let third = |n| Segment {
            from: Span { offset: n * LEN / 3, len: LEN / 3, ..span },
            at: n * LEN / 3,
        };
        read.segments = (0..3).map(third).collect();
        assert!(b.provider.read(0, read).is_ok());
        (0..polls).for_each(|_| _ = a.step() | b.step());
        b.keeps_reads = true;
        if cut(&mut a, &mut b).is_none() {
            return;
        }
        connect(&mut a, &mut b);
        expose(&mut a, &mut b, span.region, LEN);
        let (into, result) = match b.remains.last_mut().unwrap().reads.pop() {
            Some(rest) => complete(&mut a, &mut b, rest),
            None => b.reads.pop_front().map(|(_, into, result)| (into, result)).unwrap(),
        };
        assert!(result.is_ok() && *into == *source, "{result:?}");
    }
}

pub fn a_wire_that_is_cut_before_it_connects_ends_once(make: Make) {
    let mut a = Node::new(make, 0, ANY_SIZE);
    let mut b = Node::new(make, 1, ANY_SIZE);
    a.provider.open(1, proofs(0, 1)).unwrap();
    let address = b.provider.open(0, proofs(1, 0)).unwrap();
    a.provider.connect(1, &address).unwrap();
    if cut(&mut a, &mut b).is_some() {
        connect(&mut a, &mut b);
        assert_eq!([a.remains.len(), b.remains.len(), a.revoked.len()], [1, 1, 0]);
    }
}
