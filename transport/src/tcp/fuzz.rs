//! Frames for the fuzzer to start from.

use super::frame::{Frame, SMALL, StreamKind};
use crate::Span;

/// Each kind of frame alone, and all in a row.
pub fn seeds() -> Vec<Vec<u8>> {
    let request = |kind, len| Frame::ReadRequest(kind, Span { region: 1, offset: 4096, len });
    let frames = [
        Frame::Message { body: b"a release", payload: &[] },
        Frame::Message { body: b"an offer", payload: &[1; 100] },
        request(StreamKind::Control, SMALL),
        request(StreamKind::Bulk, 5 << 30),
        Frame::ReadResponse(&[2; 40]),
        Frame::Acknowledgement(3),
    ];
    let mut seeds = Vec::from(frames.map(|frame| frame.emit(|parts| parts.concat())));
    seeds.push(seeds.concat());
    seeds
}
