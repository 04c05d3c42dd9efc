//! Messages of one cache line, written and recognised a word at a time.
//!
//! They are ordinary messages. But a caller who knows what it is sending, or expects, can work out their
//! first words without a buffer, and a receiver can do so before they have come. It then compares those words
//! and parses nothing.

use tensorlane_tensor::DType;
use tensorlane_transport::Line;

use super::message::{self, CHANNEL, COUNT, DTYPE, INLINE, Notice, PIECE, RANK, REMOTE, SLOT};
use super::names::Names;
use crate::parcel::{Location, Offer};
use crate::piece::{Label, PieceBody};

const WORDS: usize = size_of::<Line>() / 8;

/// What comes before a message's body, but for its kind and its notices.
#[derive(Clone, Copy)]
pub struct Prefix<F> {
    head: u64,
    /// The words after any notices.
    fields: F,
}

/// That of a tensor of the user's, if the other end has its name. Records have fields to compare too.
#[inline(always)]
pub fn tensor<'a>(
    names: &Names,
    name: &str,
    dtype: DType,
    dims: &'a [usize],
) -> Option<Prefix<impl ExactSizeIterator<Item = u64> + Clone + use<'a>>> {
    let slot = names.find(name).filter(|_| dtype != DType::Record)? as u64;
    let head = (dtype as u64) << DTYPE | (dims.len() as u64) << RANK | slot << SLOT;
    Some(Prefix { head, fields: dims.iter().map(|&dim| dim as u64) })
}

/// That of a piece whose bytes are inline.
#[inline(always)]
pub fn piece(label: &Label) -> Prefix<impl ExactSizeIterator<Item = u64> + Clone + use<>> {
    const IN_A_STEP: u64 = 2 << CHANNEL;
    let signature = u128::from_le_bytes(label.signature);
    let fields = [label.call.step.0, label.call.number, signature as u64, (signature >> 64) as u64];
    let head = u64::from(PIECE) | IN_A_STEP | u64::from(label.strand) << DTYPE;
    Prefix { head, fields: fields.into_iter() }
}

impl<F: ExactSizeIterator<Item = u64> + Clone> Prefix<F> {
    /// Writes a message with these bytes, and gives its length if it fits.
    #[inline(always)]
    pub fn write_inline(self, line: &mut Line, notices: &[Notice], bytes: &[u8]) -> Option<usize> {
        let at = self.write(line, INLINE, notices)?;
        let body = line[at..].as_flattened_mut().get_mut(..bytes.len())?;
        match bytes.as_chunks::<8>() {
            ([word], []) => body.copy_from_slice(word),
            _ => body.copy_from_slice(bytes),
        }
        Some(8 * at + bytes.len())
    }

    /// The same for the offer of a tensor in host memory.
    #[inline(always)]
    pub fn write_offer(self, line: &mut Line, notices: &[Notice], offer: Offer) -> Option<usize> {
        let at = self.write(line, REMOTE, notices)?;
        let Offer { id, span, .. } = offer;
        let words = [id.into(), span.region, span.offset as u64, span.len as u64];
        *line[at..].first_chunk_mut()? = words.map(u64::to_le_bytes);
        Some(8 * (at + words.len()))
    }

    /// Gives the number of words that it has written.
    #[inline(always)]
    fn write(self, line: &mut Line, kind: u8, notices: &[Notice]) -> Option<usize> {
        let packed = match *notices {
            [] => 0,
            [only] => only.pack().into(),
            [first, second] => u64::from(first.pack()) | u64::from(second.pack()) << 32,
            _ => return None,
        };
        line[0] = (self.head | u64::from(kind) | (notices.len() as u64) << COUNT).to_le_bytes();
        line[1] = packed.to_le_bytes();
        let start = 1 + usize::from(!notices.is_empty());
        let end = Some(start + self.fields.len()).filter(|&end| end <= WORDS)?;
        line[start..end].iter_mut().zip(self.fields).for_each(|(to, it)| *to = it.to_le_bytes());
        Some(end)
    }

    /// The notices and the body of a message of `len` bytes, if it has this prefix and is on the host.
    #[inline(always)]
    pub fn recognise<'a>(
        &self,
        line: &'a Line,
        len: usize,
    ) -> Option<(impl Iterator<Item = Notice> + use<'a, F>, PieceBody<'a>)> {
        let head = u64::from_le_bytes(line[0]);
        let count = usize::from((head >> COUNT) as u8);
        // What is left is the kind, if the rest is as expected.
        let kind = head & !(0xff << COUNT) ^ self.head;
        let start = 1 + usize::from(count > 0);
        let end = start + self.fields.len();
        let fields = line.get(start..end)?.iter().zip(self.fields.clone());
        let differences = fields.fold(0, |all, (word, it)| all | u64::from_le_bytes(*word) ^ it);
        let body = line.as_flattened().get(8 * end..len).filter(|_| differences == 0)?;
        let notices = line[1].as_chunks().0.get(..count)?.iter().map(|&it| Notice::unpack(it));
        let is_piece = self.head as u8 == PIECE;
        match kind {
            0 => Some((notices, PieceBody::Inline(body))),
            kind if kind == u64::from(REMOTE) && !is_piece => {
                let offer = message::offer(body, Location::Host)?;
                Some((notices, PieceBody::Offered { offer, is_waiting: false }))
            }
            _ => None,
        }
    }
}

const _: () = assert!(INLINE == 0, "a prefix's own kind is that of a message with its bytes");

#[cfg(test)]
mod tests {
    use tensorlane_tensor::Shape;
    use tensorlane_transport::{MAX_MESSAGE, Span};

    use super::*;
    use crate::key::{Key, StepId};
    use crate::piece::CallKey;
    use crate::wire::{Outgoing, encode};

    #[test]
    fn a_line_is_the_ordinary_message_and_no_other_is_recognised() {
        let names = &mut Names::default();
        let key = Key::user(1, "x");
        let shape = Shape::new(&[3]).unwrap();
        let span = Span { region: 4, offset: 64, len: 3 };
        let offer = Offer { id: 9, span, location: Location::Host };
        let call = CallKey { step: StepId(5), number: 6 };
        let label = Label { call, strand: 2, signature: std::array::from_fn(|it| it as u8) };
        assert!(tensor(names, "x", DType::U8, &shape).is_none());
        let buffer = &mut [0; MAX_MESSAGE];
        encode(buffer, names, &[], Outgoing::Inline(&key, DType::U8, &shape, b"abc"));
        let of_tensor = tensor(names, "x", DType::U8, &shape).unwrap();
        let all = [Notice::Released(3), Notice::Consumed];
        for (notices, kind) in (0..3).flat_map(|it| [0, 1, 2].map(|kind| (&all[..it], kind))) {
            let mut line = Line::default();
            let (len, message) = match kind {
                0 => (
                    of_tensor.clone().write_inline(&mut line, notices, b"abc"),
                    Outgoing::Inline(&key, DType::U8, &shape, b"abc"),
                ),
                1 => (
                    of_tensor.clone().write_offer(&mut line, notices, offer),
                    Outgoing::Remote(&key, DType::U8, &shape, offer),
                ),
                _ => (
                    piece(&label).write_inline(&mut line, notices, b"abc"),
                    Outgoing::Piece(&label, PieceBody::Inline(b"abc")),
                ),
            };
            let len = len.unwrap();
            assert_eq!(line.as_flattened()[..len], *encode(buffer, names, notices, message));
            let notices_in = |line: &Line| match kind {
                2 => piece(&label).recognise(line, len).map(|it| Vec::from_iter(it.0)),
                _ => of_tensor.recognise(line, len).map(|it| Vec::from_iter(it.0)),
            };
            assert_eq!(notices_in(&line).unwrap(), notices);
            let last_field = usize::from(!notices.is_empty()) + if kind == 2 { 4 } else { 1 };
            for (word, byte) in (2..8).map(|byte| (0, byte)).chain([(0, 0), (last_field, 7)]) {
                let mut other = line;
                other[word][byte] ^= 2;
                assert!(notices_in(&other).is_none());
            }
        }
    }
}
