//! A wire under a peer whose every word has been mutated. It needs no libfabric.

use std::time::Duration;

use tensorlane_base::Result;
use tensorlane_tensor::{BufferMut, Place};

use super::alarms::Alarms;
use super::frame::{self, Address, Control, Frame, Kind, Location, RemoteRegion, Signal, WireId};
use super::port::Port;
use super::reads::Reads;
use super::select::Wishes;
use super::shared::Shared;
use super::wire::Wire;
use crate::{MAX_MESSAGE, Proofs, Read, Segment, Span};

const ID: WireId = WireId { nonce: 7, index: 0 };
const REGION: RemoteRegion = RemoteRegion { address: u64::MAX - 5000, key: 9, len: 4096 };

fn mutate(rng: &mut fastrand::Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..4) {
        // Most of what is parsed is near the start.
        let at = rng.usize(..=bytes.len().min(48));
        match rng.u8(..5) {
            0 => bytes.truncate(at),
            1 => drop(bytes.splice(at..at, vec![0xff; rng.usize(..10)])),
            2 => bytes.resize(rng.usize(..2 * frame::max_frame(frame::MAX_PAYLOAD)), rng.u8(..)),
            3 if at < bytes.len() => bytes[at] ^= 1 << rng.u8(..8),
            _ if at < bytes.len() => bytes[at] = rng.u8(..),
            _ => {}
        }
    }
}

/// An address, two signals, and then frames that are out of order.
fn conversation() -> Vec<Vec<u8>> {
    let location = || Location { generation: 3, name: vec![2; 16] };
    let address =
        Address { proof: [1; 32], provider: String::new(), wire: ID, location: Some(location()) };
    let framed = |number, kind, body: &[u8], payload: &[u8]| {
        let frame = Frame { to: ID, number, ack: 0, kind, wants_ack: true, body, payload };
        let mut bytes = vec![0; frame.len()];
        frame.emit(&mut bytes);
        bytes
    };
    let control = |number, control| framed(number, Kind::Control, &frame::emit(&control), &[]);
    vec![
        frame::emit(&address),
        frame::emit(&(ID, Signal::Moving(3))),
        frame::emit(&(ID, Signal::Moved(location()))),
        control(2, Control::Retire { id: 1 }),
        control(0, Control::Hello),
        framed(0, Kind::Ack, &[], &[]),
        control(1, Control::Expose { id: 1, generation: 3, region: REGION }),
        framed(3, Kind::Control, &frame::emit(&Control::Hello), &[5; 300]),
    ]
}

fn listen(shared: &mut Shared, words: &[Vec<u8>]) -> Result<()> {
    let (mut wire, _) = Wire::open(shared, 1, ID, Proofs { ours: [0; 32], theirs: [1; 32] });
    wire.connect(shared, &words[0])?;
    words[1..3].iter().try_for_each(|bytes| wire.handle_signal(bytes))?;
    for bytes in &words[3..] {
        if let Some(Frame { body, payload, .. }) = Frame::parse(bytes) {
            assert!(body.len() <= MAX_MESSAGE && payload.len() <= frame::MAX_PAYLOAD);
        }
        let mut next = Some(bytes.clone());
        while let Some(bytes) = next {
            let message = wire.receive(&mut shared.events, &bytes)?;
            assert!(message.is_none(), "a wire that has not connected delivered a message");
            wire.advance(shared)?;
            next = wire.take_early();
        }
    }
    assert!(!wire.is_connected(), "it was acknowledged a frame that it never sent");
    Ok(())
}

#[test]
fn a_mutated_conversation_is_taken_or_refused_and_never_panics() {
    let port = Port::new(Wishes::default(), 2, Duration::ZERO, None);
    let mut shared = Shared::new(port, Alarms::new(Duration::from_secs(1)).unwrap(), 1 << 20);
    assert_eq!(listen(&mut shared, &conversation()), Ok(()));
    let mut refused = 0;
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut words = conversation();
        let victim = rng.usize(..words.len());
        mutate(&mut rng, &mut words[victim]);
        refused += usize::from(listen(&mut shared, &words).is_err());
        shared.events.clear();
    }
    assert!((5000..19_000).contains(&refused), "{refused}");
}

#[test]
fn whatever_keys_a_peer_gives_each_piece_stays_within_them_and_its_destination() {
    const LEN: usize = 3000;
    let mut landed = 0;
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = frame::emit(&Control::Expose { id: 1, generation: 3, region: REGION });
        mutate(&mut rng, &mut bytes);
        let Ok(Control::Expose { id, generation, region }) = frame::parse(&bytes, "") else {
            continue;
        };
        let mut reads = Reads::default();
        let from = Span { region: 1, offset: rng.usize(..2000), len: LEN };
        let into = BufferMut::adopt(vec![0u8; LEN]);
        let mut read = Read { token: 0, into, segments: [Segment { from, at: 0 }].into() };
        if reads.expose(id, generation, region).and_then(|()| reads.check(&mut read)).is_err() {
            continue;
        }
        reads.add(read, Place { region: 5, offset: 0 });
        while let Some(piece) = reads.next_piece(3, 700).unwrap() {
            assert!(piece.into.offset + piece.from.len <= LEN && generation == 3);
            assert_eq!(
                piece.from.address - region.address,
                (from.offset + piece.into.offset) as u64
            );
            assert!(from.offset + piece.into.offset + piece.from.len <= region.len);
            match rng.bool() {
                true => reads.put_back(piece.index),
                false => landed += reads.land(piece.index).iter().count(),
            }
        }
    }
    assert!(landed > 100, "{landed}");
}
