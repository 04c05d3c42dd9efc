//! The layout of a string tensor: where each string ends, as a `u64`, then all their bytes.
//!
//! One flat buffer lets strings be offered, read and viewed like any other tensor.

use tensorlane_base::{Result, ensure, error};

use crate::{Allocator, Buffer, BufferMut};

const END: usize = size_of::<u64>();

pub fn pack(allocator: &dyn Allocator, strings: &[impl AsRef<[u8]>]) -> Result<Buffer> {
    let len = strings.iter().map(|s| s.as_ref().len() + END).fold(0, usize::saturating_add);
    let mut buffer = BufferMut::new(allocator, len)?;
    let (ends, text) = buffer.split_at_mut(strings.len() * END);
    let mut at = 0;
    for (string, end) in strings.iter().map(AsRef::as_ref).zip(ends.as_chunks_mut().0) {
        text[at..at + string.len()].copy_from_slice(string);
        at += string.len();
        *end = at.to_le_bytes();
    }
    Ok(buffer.freeze())
}

pub fn check(bytes: &[u8], count: usize) -> Result<()> {
    let (ends, text) =
        count.checked_mul(END).and_then(|len| bytes.split_at_checked(len)).ok_or_else(|| {
            error!(InvalidArgument, "{count} strings cannot fit {} bytes", bytes.len())
        })?;
    let ends = ends.as_chunks().0.iter().map(|end| usize::from_le_bytes(*end));
    let whole = ends.clone().is_sorted() && ends.clone().next_back().unwrap_or(0) == text.len();
    ensure!(whole, InvalidArgument, "the lengths in a string tensor do not match its bytes");
    Ok(())
}

/// The strings in `bytes`, which have passed [`check`].
pub fn unpack(bytes: &[u8], count: usize) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
    let (ends, text) = bytes.split_at(count * END);
    let end = move |i: usize| usize::from_le_bytes(ends.as_chunks().0[i]);
    (0..count).map(move |i| &text[i.checked_sub(1).map_or(0, end)..end(i)])
}
