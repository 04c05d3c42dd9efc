//! A tensor's bytes in a shard.
//!
//! Numbers are stored as they are in memory. Strings are stored as a varint for each length, a
//! checksum of the lengths, and then all the bytes. Both checksums cover the lengths as fixed-width
//! integers.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take, Write};

use crc32c::crc32c_append;
use prost::encoding::{decode_varint, encode_varint, encoded_len_varint};
use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_tensor::{Tensor, raw};

use super::mask;
use crate::read::reserve_strings;

/// Bytes are checksummed in chunks of this size, while they are still in the cache.
const CHUNK: usize = 256 << 10;

/// The fewest bytes in which `count` strings can be stored.
pub fn least_for_strings(count: usize) -> usize {
    count + size_of::<u32>()
}

fn sum_length(crc: u32, len: usize) -> u32 {
    match u32::try_from(len) {
        Ok(short) => crc32c_append(crc, &short.to_le_bytes()),
        Err(_) => crc32c_append(crc, &len.to_le_bytes()),
    }
}

/// How many bytes [`emit`] writes.
pub fn stored_len(tensor: &Tensor) -> usize {
    let Ok(strings) = tensor.strings() else { return raw::buffer(tensor).len() };
    let with_length = |string: &[u8]| encoded_len_varint(string.len() as u64) + string.len();
    strings.map(with_length).sum::<usize>() + size_of::<u32>()
}

/// Writes `tensor`, and returns the size and checksum for its index entry.
pub fn emit(tensor: &Tensor, out: &mut dyn Write) -> Result<(usize, u32)> {
    let mut crc = 0;
    let mut size = 0;
    let strings = tensor.strings().ok();
    let mut lengths = Vec::new();
    for string in strings.clone().into_iter().flatten() {
        encode_varint(string.len() as u64, &mut lengths);
        crc = sum_length(crc, string.len());
    }
    out.write_all(&lengths)?;
    let of_lengths = mask(crc).to_le_bytes();
    let mut put = |bytes: &[u8]| {
        size += bytes.len();
        bytes.chunks(CHUNK).try_for_each(|chunk| {
            crc = crc32c_append(crc, chunk);
            out.write_all(chunk)
        })
    };
    match strings {
        Some(mut strings) => put(&of_lengths).and_then(|()| strings.try_for_each(put))?,
        None => put(raw::buffer(tensor))?,
    }
    Ok((lengths.len() + size, mask(crc)))
}

/// The `count` strings that are stored in `bytes`, if their checksum is `sum`.
pub fn strings(bytes: &[u8], count: usize, sum: u32) -> Result<Vec<&[u8]>> {
    let damaged = || error!(DataLoss, "its {} bytes do not hold {count} strings", bytes.len());
    let length = |rest: &mut &[u8]| decode_varint(rest).map(|n| n as usize).map_err(|_| damaged());
    let mut lengths = bytes;
    let mut rest = bytes;
    let mut crc = 0;
    for _ in 0..count {
        crc = sum_length(crc, length(&mut rest)?);
    }
    let (of_lengths, mut text) = rest.split_first_chunk().ok_or_else(damaged)?;
    check(crc, u32::from_le_bytes(*of_lengths))?;
    check(crc32c_append(crc, rest), sum)?;
    let mut strings = reserve_strings(count)?;
    for _ in 0..count {
        strings.push(text.split_off(..length(&mut lengths)?).ok_or_else(damaged)?);
    }
    if text.is_empty() { Ok(strings) } else { Err(damaged()) }
}

fn check(crc: u32, stored: u32) -> Result<()> {
    let found = mask(crc);
    ensure!(
        found == stored || cfg!(fuzzing),
        DataLoss,
        "the checksum does not match: {stored:#010x} is stored, but the bytes give {found:#010x}"
    );
    Ok(())
}

/// Reads one entry's bytes sequentially, computing their checksum.
pub struct EntryReader {
    reader: BufReader<Take<File>>,
    size: usize,
    at: usize,
    crc: u32,
}

impl EntryReader {
    pub fn new(mut file: File, offset: usize, size: usize) -> Result<Self> {
        file.seek(SeekFrom::Start(offset as u64))?;
        // A full chunk is larger than this buffer, so `BufReader` reads it straight into its
        // destination.
        let reader = BufReader::with_capacity(size.min(CHUNK / 4), file.take(size as u64));
        Ok(Self { reader, size, at: 0, crc: 0 })
    }

    /// Fills `out` from byte `start`, which must not be before the end of the previous read.
    pub fn read(&mut self, start: usize, out: &mut [u8]) -> Result<()> {
        while self.at < start {
            let skipped = self.reader.fill_buf()?;
            let len = skipped.len().min(start - self.at);
            ensure!(len > 0, DataLoss, "{SHRANK}");
            self.crc = crc32c_append(self.crc, &skipped[..len]);
            self.reader.consume(len);
            self.at += len;
        }
        for chunk in out.chunks_mut(CHUNK) {
            self.reader.read_exact(chunk).map_err(|why| match why.kind() {
                io::ErrorKind::UnexpectedEof => error!(DataLoss, "{SHRANK}"),
                _ => Error::from(why),
            })?;
            self.crc = crc32c_append(self.crc, chunk);
        }
        self.at += out.len();
        Ok(())
    }

    /// Reads the remaining bytes, and checks the whole entry against the checksum `sum`.
    pub fn verify(mut self, sum: u32) -> Result<()> {
        self.read(self.size, &mut [])?;
        check(self.crc, sum)
    }
}

const SHRANK: &str = "the file was cut short while it was read";
