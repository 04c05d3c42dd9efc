//! What travels on the quick stream.
//!
//! ```text
//! frame = kind:u8 way:u8 len:u16 extra:u32 body[len] bytes[extra]
//! ```
//!
//! A message's extra bytes are its enclosure. A request's body is a region, an offset and a length,
//! and `way` is the stream to answer on. An answer has only extra bytes. Integers are little-endian.

use tensorlane_base::{Result, bail, ensure};

use crate::{MAX_MESSAGE, Span};

/// The most bytes in an enclosure, and in a read that is answered on the quick stream.
pub const SMALL: usize = 64 << 10;
pub const MAX_FRAME: usize = HEAD + MAX_MESSAGE + SMALL;

const HEAD: usize = 8;
const SPAN: usize = 24;

const MESSAGE: u8 = 1;
const REQUEST: u8 = 2;
const ANSWER: u8 = 3;

/// One of a connection's two streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Quick,
    Bulk,
}

pub const WAYS: [Way; 2] = [Way::Quick, Way::Bulk];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Message { body: &'a [u8], enclosure: &'a [u8] },
    Request(Way, Span),
    Answer(&'a [u8]),
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes` and its length, or `None` if more of it is to come.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>> {
        let Some((&[kind, way, a, b, c, d, e, f], rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let len = usize::from(u16::from_le_bytes([a, b]));
        let extra = u32::from_le_bytes([c, d, e, f]) as usize;
        let is_sound = matches!(
            (kind, way, len, extra),
            (MESSAGE, 0, ..=MAX_MESSAGE, ..=SMALL)
                | (REQUEST, 0 | 1, SPAN, 0)
                | (ANSWER, 0, 0, ..=SMALL)
        );
        ensure!(is_sound, Internal, "it sent a malformed frame");
        let Some((body, bytes)) = rest.get(..len + extra).map(|all| all.split_at(len)) else {
            return Ok(None);
        };
        let frame = match (kind, body.as_chunks().0) {
            (MESSAGE, _) => Self::Message { body, enclosure: bytes },
            (REQUEST, &[region, offset, len]) => {
                let offset = usize::from_le_bytes(offset);
                let len = usize::from_le_bytes(len);
                let way = WAYS[usize::from(way)];
                let region = u64::from_le_bytes(region);
                if len == 0 || (way == Way::Quick && len > SMALL) {
                    bail!(Internal, "it sent a malformed request for {len} bytes");
                }
                Self::Request(way, Span { region, offset, len })
            }
            _ => Self::Answer(bytes),
        };
        Ok(Some((frame, HEAD + len + extra)))
    }

    /// Shows `write` the frame's bytes, in three parts.
    #[inline]
    pub fn emit<T>(&self, write: impl FnOnce([&[u8]; 3]) -> T) -> T {
        let words;
        let (kind, way, body, bytes): (_, _, &[u8], &[u8]) = match *self {
            Self::Message { body, enclosure } => (MESSAGE, 0, body, enclosure),
            Self::Request(way, Span { region, offset, len }) => {
                words = [region, offset as u64, len as u64].map(u64::to_le_bytes);
                (REQUEST, way as u8, words.as_flattened(), &[])
            }
            Self::Answer(bytes) => (ANSWER, 0, &[], bytes),
        };
        write([&head(kind, way, body.len(), bytes.len()), body, bytes])
    }
}

/// What goes before the `len` bytes of an answer.
#[inline]
pub fn answer_head(len: usize) -> [u8; HEAD] {
    head(ANSWER, 0, 0, len)
}

#[inline]
fn head(kind: u8, way: u8, len: usize, extra: usize) -> [u8; HEAD] {
    let lengths = (len as u64) << 16 | (extra as u64) << 32;
    (u64::from(kind) | u64::from(way) << 8 | lengths).to_le_bytes()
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
            Frame::Message { body: b"offer", enclosure: &[7; 20] },
            Frame::Request(Way::Bulk, Span { region: 3, offset: 64, len: 1 << 33 }),
            Frame::Answer(b"bytes"),
            Frame::Request(Way::Quick, Span { region: 3, offset: 0, len: SMALL }),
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
