//! What travels on the control stream.
//!
//! ```text
//! frame = kind:u8 stream:u8 len:u16 extra:u32 body[len] bytes[extra]
//! ```
//!
//! A message's extra bytes are its eager payload. A read request's body is a region, an offset and
//! a length, and `stream` is the one to respond on. A response has only extra bytes. An
//! acknowledgement has no bytes, and `extra` counts the messages that have been taken since the last.
//! Integers are little-endian.

use tensorlane_base::{Result, bail, ensure};

use crate::{MAX_MESSAGE, Span};

/// The most bytes in an eager payload, and in a read that is answered on the control stream.
pub const SMALL: usize = 64 << 10;
pub const MAX_FRAME: usize = HEAD + MAX_MESSAGE + SMALL;

const HEAD: usize = 8;
const SPAN: usize = 24;

const MESSAGE: u8 = 1;
const READ_REQUEST: u8 = 2;
const READ_RESPONSE: u8 = 3;
const ACKNOWLEDGEMENT: u8 = 4;

/// One of a connection's two streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    Control,
    Bulk,
}

pub const STREAMS: [StreamKind; 2] = [StreamKind::Control, StreamKind::Bulk];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Message { body: &'a [u8], payload: &'a [u8] },
    ReadRequest(StreamKind, Span),
    ReadResponse(&'a [u8]),
    Acknowledgement(u32),
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes` and its length, or `None` if more of it is to come.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>> {
        let Some((&[kind, stream, a, b, c, d, e, f], rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let len = usize::from(u16::from_le_bytes([a, b]));
        let extra = u32::from_le_bytes([c, d, e, f]) as usize;
        if (kind, stream, len) == (ACKNOWLEDGEMENT, 0, 0) {
            return Ok(Some((Self::Acknowledgement(extra as u32), HEAD)));
        }
        let is_sound = matches!(
            (kind, stream, len, extra),
            (MESSAGE, 0, ..=MAX_MESSAGE, ..=SMALL)
                | (READ_REQUEST, 0 | 1, SPAN, 0)
                | (READ_RESPONSE, 0, 0, ..=SMALL)
        );
        ensure!(is_sound, Internal, "it sent a malformed frame");
        let Some((body, bytes)) = rest.get(..len + extra).map(|all| all.split_at(len)) else {
            return Ok(None);
        };
        let frame = match (kind, body.as_chunks().0) {
            (MESSAGE, _) => Self::Message { body, payload: bytes },
            (READ_REQUEST, &[region, offset, len]) => {
                let offset = usize::from_le_bytes(offset);
                let len = usize::from_le_bytes(len);
                let stream = STREAMS[usize::from(stream)];
                let region = u64::from_le_bytes(region);
                if len == 0 || (stream == StreamKind::Control && len > SMALL) {
                    bail!(Internal, "it sent a malformed request for {len} bytes");
                }
                Self::ReadRequest(stream, Span { region, offset, len })
            }
            _ => Self::ReadResponse(bytes),
        };
        Ok(Some((frame, HEAD + len + extra)))
    }

    /// Passes the frame's bytes to `write`, in three parts.
    #[inline]
    pub fn emit<T>(&self, write: impl FnOnce([&[u8]; 3]) -> T) -> T {
        let words;
        let (kind, stream, body, bytes): (_, _, &[u8], &[u8]) = match *self {
            Self::Message { body, payload } => (MESSAGE, 0, body, payload),
            Self::ReadRequest(stream, Span { region, offset, len }) => {
                words = [region, offset as u64, len as u64].map(u64::to_le_bytes);
                (READ_REQUEST, stream as u8, words.as_flattened(), &[])
            }
            Self::ReadResponse(bytes) => (READ_RESPONSE, 0, &[], bytes),
            Self::Acknowledgement(count) => return write([&acknowledgement(count), &[], &[]]),
        };
        write([&head(kind, stream, body.len(), bytes.len()), body, bytes])
    }
}

/// The header of a read response of `len` bytes.
#[inline]
pub fn response_head(len: usize) -> [u8; HEAD] {
    head(READ_RESPONSE, 0, 0, len)
}

/// The whole of a [`Frame::Acknowledgement`].
#[inline]
pub fn acknowledgement(count: u32) -> [u8; HEAD] {
    head(ACKNOWLEDGEMENT, 0, 0, count as usize)
}

#[inline]
fn head(kind: u8, stream: u8, len: usize, extra: usize) -> [u8; HEAD] {
    let lengths = (len as u64) << 16 | (extra as u64) << 32;
    (u64::from(kind) | u64::from(stream) << 8 | lengths).to_le_bytes()
}

/// Panics unless every frame that `bytes` holds is within its limits and is written back the same.
/// Gives the number of frames.
#[cfg(any(test, feature = "fuzz"))]
pub fn check(mut bytes: &[u8]) -> usize {
    let mut frames = 0;
    while let Ok(Some((frame, len))) = Frame::parse(bytes) {
        assert!(len <= MAX_FRAME && frame.emit(|parts| parts.concat()) == bytes[..len]);
        assert!(matches!(Frame::parse(&bytes[..len - 1]), Ok(None)));
        bytes = &bytes[len..];
        frames += 1;
    }
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_frames_are_refused_or_still_within_their_limits() {
        let frames = [
            Frame::Message { body: b"offer", payload: &[7; 20] },
            Frame::ReadRequest(StreamKind::Bulk, Span { region: 3, offset: 64, len: 1 << 33 }),
            Frame::ReadResponse(b"bytes"),
            Frame::ReadRequest(StreamKind::Control, Span { region: 3, offset: 0, len: SMALL }),
        ];
        let whole = frames.map(|frame| frame.emit(|parts| parts.concat()));
        for (frame, bytes) in frames.iter().zip(&whole) {
            assert_eq!(Frame::parse(bytes), Ok(Some((*frame, bytes.len()))));
        }
        let whole = whole.concat();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..50_000 {
            let mut damaged = whole.clone();
            (0..3).for_each(|_| damaged[rng.usize(..whole.len())] = rng.u8(..) >> rng.u8(..8));
            refused += usize::from(check(&damaged) < frames.len());
        }
        assert!((20_000..45_000).contains(&refused), "{refused}");
    }
}
