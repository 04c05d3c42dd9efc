//! The packet format and the invariant CRC.

use std::time::Duration;

use fastrand::Rng;

use super::simulator::random_bytes;
use crate::icrc::{self, Flow};
use crate::packet::{self, MAX_PACKET, Psn, not_ready_wait};

fn flow(from: &str, to: &str) -> Flow {
    Flow { from: from.parse().unwrap(), to: to.parse().unwrap() }
}

fn with_crc(flow: Flow, identification: u16, packet: &[u8]) -> Vec<u8> {
    [packet, &icrc::compute(flow, identification, packet).to_le_bytes()].concat()
}

#[test]
fn sequence_numbers_compare_across_the_wrap() {
    let last = Psn::new(0xff_ffff);
    assert_eq!((last + 1, (last + 5).since(last), last.since(last + 5)), (Psn::new(0), 5, -5));
    assert!(last.is_before(last + 0x7f_ffff) && !last.is_before(last + 0x80_0001));
}

#[test]
fn not_ready_codes_are_the_specifications() {
    let waits = [(0, 655_360), (1, 10), (2, 20), (3, 30), (5, 60), (12, 640), (31, 491_520)];
    for (code, microseconds) in waits {
        assert_eq!(not_ready_wait(code), Duration::from_micros(microseconds));
    }
}

#[test]
fn the_identification_is_recovered_at_every_length() {
    let rng = &mut Rng::with_seed(1);
    let flow = flow("192.0.2.1:49152", "192.0.2.2:4791");
    for len in (12..=MAX_PACKET).step_by(4) {
        let packet = random_bytes(rng, len);
        let identification = rng.u16(..);
        let datagram = with_crc(flow, identification, &packet);
        assert_eq!(icrc::verify(flow, &datagram), Some((&packet[..], identification)));
    }
}

/// Whether a flip is caught depends only on its distance from the start, so the longest packet
/// stands for all. Byte 4 is for congestion marks, which switches may set.
#[test]
fn no_flipped_bit_passes_for_a_packet_of_ours() {
    for flow in [flow("192.0.2.1:1", "192.0.2.2:2"), flow("[2001:db8::1]:1", "[2001:db8::2]:2")] {
        let mut datagram = with_crc(flow, 0, &[0x5a; MAX_PACKET]);
        for bit in 0..8 * datagram.len() {
            datagram[bit / 8] ^= 1 << (bit % 8);
            let passes = icrc::verify(flow, &datagram).is_some_and(|it| it.1 < 64);
            assert_eq!(passes, bit / 8 == 4, "bit {bit}");
            datagram[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn any_bytes_are_refused_or_survive_a_round_trip() {
    let rng = &mut Rng::with_seed(2);
    let flow = flow("192.0.2.1:1", "192.0.2.2:2");
    let mut parsed = 0;
    for _ in 0..200_000 {
        let len = rng.usize(..48);
        let mut bytes = random_bytes(rng, len);
        let head = [
            if rng.u8(..16) == 0 { rng.u8(0x64..0x66) } else { rng.u8(..0x22) },
            rng.u8(..) & 0xf0,
            0xff,
            0xff,
        ];
        bytes.iter_mut().zip(head).for_each(|(byte, plausible)| *byte = plausible);
        parsed += usize::from(packet::check(&bytes));
        assert!(icrc::verify(flow, &bytes).is_none_or(|it| it.1 >= 64));
    }
    assert!(parsed > 8_000, "only {parsed} were packets");
}
