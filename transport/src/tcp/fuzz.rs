//! Frames for the fuzzer to start from.

use super::frame::{Frame, SMALL, Way};
use crate::Span;

/// Each kind of frame alone, and all in a row.
pub fn seeds() -> Vec<Vec<u8>> {
    let request = |way, len| Frame::Request(way, Span { region: 1, offset: 4096, len });
    let frames = [
        Frame::Message { body: b"a release", enclosure: &[] },
        Frame::Message { body: b"an offer", enclosure: &[1; 100] },
        request(Way::Quick, SMALL),
        request(Way::Bulk, 5 << 30),
        Frame::Answer(&[2; 40]),
    ];
    let mut seeds = Vec::from(frames.map(|frame| frame.emit(|parts| parts.concat())));
    seeds.push(seeds.concat());
    seeds
}
