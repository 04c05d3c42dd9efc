//! LevelDB's sorted table (SSTable), the file format of an index.
//!
//! The data blocks come first, then a metaindex block, an index block that lists the data blocks,
//! and a footer with the handles of those two. Each block is followed by its compression type and
//! its checksum.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use crc32c::crc32c;
use prost::encoding::{decode_varint, encode_varint};
use tensorlane_base::{Result, bail, ensure, error};

use super::mask;

pub type Table = BTreeMap<Vec<u8>, Vec<u8>>;

/// The largest index, in its file or unpacked. A tensor takes some 150 bytes of it.
pub const MAX_INDEX_BYTES: usize = 256 << 20;

const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
/// The footer's space for two block handles.
const HANDLES_LEN: usize = 40;
const TRAILER: usize = 5;
const UNCOMPRESSED: u8 = 0;
const SNAPPY: u8 = 1;
/// A block is closed once its entries take this many bytes.
const BLOCK_SIZE: usize = 256 << 10;
/// One key in this many is written in full. The others share a prefix with the previous key.
const RESTART_INTERVAL: usize = 16;
/// The most that a block may expand, by Snappy or by prefix sharing. Snappy's ratio is below 22,
/// and TensorFlow's prefix sharing cannot exceed [`RESTART_INTERVAL`].
const MAX_GROWTH: usize = 32;

pub fn parse(file: &[u8]) -> Result<Table> {
    let parts = file.strip_suffix(&MAGIC).and_then(<[u8]>::split_last_chunk::<HANDLES_LEN>);
    let Some((body, footer)) = parts else {
        bail!(DataLoss, "this is not a checkpoint's index, or one that is cut short");
    };
    let mut footer = &footer[..];
    let metaindex = block_handle(&mut footer)?;
    let index_block = block_handle(&mut footer)?;
    ensure!(footer.iter().all(|&byte| byte == 0), DataLoss, "the footer is damaged");
    block(body, metaindex)?;

    let mut table = Table::new();
    let mut end = 0;
    let mut size = 0;
    entries(&block(body, index_block)?, &mut |_, mut value| {
        let range = block_handle(&mut value)?;
        ensure!(range.start >= end, DataLoss, "the blocks overlap at byte {}", range.start);
        end = range.end;
        entries(&block(body, range)?, &mut |key, value| {
            let sorted = table.last_key_value().is_none_or(|(last, _)| last.as_slice() < key);
            ensure!(sorted, DataLoss, "the keys are out of order");
            size += key.len() + value.len() + size_of::<[Vec<u8>; 2]>();
            let fits = size <= MAX_INDEX_BYTES;
            ensure!(fits, DataLoss, "the index unpacks to more than {MAX_INDEX_BYTES} bytes");
            table.insert(key.into(), value.into());
            Ok(())
        })
    })?;
    Ok(table)
}

fn number(bytes: &mut &[u8]) -> Result<usize> {
    let number = decode_varint(bytes).map_err(|_| error!(DataLoss, "a number is damaged"))?;
    Ok(number as usize)
}

fn block_handle(bytes: &mut &[u8]) -> Result<Range<usize>> {
    let start = number(bytes)?;
    Ok(start..start.saturating_add(number(bytes)?))
}

fn block(body: &[u8], Range { start, end }: Range<usize>) -> Result<Cow<'_, [u8]>> {
    let Some(&[compression, ref sum @ ..]) =
        body.get(end..).and_then(<[u8]>::first_chunk::<TRAILER>)
    else {
        bail!(DataLoss, "a block ends at byte {end}, but there are only {}", body.len());
    };
    let intact = mask(crc32c(&body[start..=end])) == u32::from_le_bytes(*sum);
    ensure!(
        intact || cfg!(fuzzing),
        DataLoss,
        "the checksum of the block at byte {start} does not match"
    );
    let bytes = &body[start..end];
    let damaged = |why| error!(DataLoss, "the block at byte {start} is damaged ({why})");
    match compression {
        UNCOMPRESSED => Ok(bytes.into()),
        SNAPPY => {
            let len = snap::raw::decompress_len(bytes).map_err(damaged)?;
            let possible = len <= MAX_INDEX_BYTES.min(bytes.len() * MAX_GROWTH);
            ensure!(possible, DataLoss, "a block of {} bytes cannot unpack to {len}", bytes.len());
            Ok(snap::raw::Decoder::new().decompress_vec(bytes).map_err(damaged)?.into())
        }
        other => bail!(DataLoss, "the block at byte {start} has the unknown compression {other}"),
    }
}

type Visit<'a> = dyn FnMut(&[u8], &[u8]) -> Result<()> + 'a;

/// A block holds its entries, the offset of each restart point, and the number of restart points.
fn entries(block: &[u8], visit: &mut Visit<'_>) -> Result<()> {
    let damaged = || error!(DataLoss, "a block's entries do not fit it");
    let (rest, restarts) = block.split_last_chunk().ok_or_else(damaged)?;
    let len = rest.len().checked_sub(4 * u32::from_le_bytes(*restarts) as usize);
    let mut rest = &rest[..len.ok_or_else(damaged)?];
    let mut key = Vec::new();
    let mut room = block.len() * MAX_GROWTH;
    while !rest.is_empty() {
        let shared = number(&mut rest)?;
        let own = number(&mut rest)?;
        let len = number(&mut rest)?;
        if shared > key.len() {
            return Err(damaged());
        }
        key.truncate(shared);
        key.extend(rest.split_off(..own).ok_or_else(damaged)?);
        room = room.checked_sub(key.len()).ok_or_else(damaged)?;
        visit(&key, rest.split_off(..len).ok_or_else(damaged)?)?;
    }
    Ok(())
}

pub fn emit(table: &Table) -> Vec<u8> {
    let mut file = Vec::new();
    let mut index_block = BlockBuilder::new(1);
    let mut block = BlockBuilder::new(RESTART_INTERVAL);
    for (at, (key, value)) in table.iter().enumerate() {
        block.add(key, value);
        // A block's index key may be anything from its last key up to the next block's first.
        if at + 1 == table.len() {
            index_block.add(&successor(key), &block.close(&mut file));
        } else if block.bytes.len() >= BLOCK_SIZE {
            index_block.add(key, &block.close(&mut file));
        }
    }
    let mut footer = [block.close(&mut file), index_block.close(&mut file)].concat();
    footer.resize(HANDLES_LEN, 0);
    [&file[..], &footer, &MAGIC].concat()
}

/// A short key that sorts at or after `key`.
fn successor(key: &[u8]) -> Vec<u8> {
    match key.iter().position(|&byte| byte != u8::MAX) {
        Some(at) => [&key[..at], &[key[at] + 1]].concat(),
        None => key.into(),
    }
}

struct BlockBuilder {
    interval: usize,
    count: usize,
    bytes: Vec<u8>,
    restarts: Vec<u32>,
    last: Vec<u8>,
}

impl BlockBuilder {
    fn new(interval: usize) -> Self {
        Self { interval, count: 0, bytes: Vec::new(), restarts: vec![0], last: Vec::new() }
    }

    fn add(&mut self, key: &[u8], value: &[u8]) {
        if self.count == self.interval {
            self.restarts.push(self.bytes.len() as u32);
            self.last.clear();
            self.count = 0;
        }
        let shared = key.iter().zip(&self.last).take_while(|(a, b)| a == b).count();
        for number in [shared, key.len() - shared, value.len()] {
            encode_varint(number as u64, &mut self.bytes);
        }
        self.bytes.extend(key[shared..].iter().chain(value));
        self.last = key.into();
        self.count += 1;
    }

    /// Appends the block to `file`, resets `self`, and returns the block's encoded handle.
    fn close(&mut self, file: &mut Vec<u8>) -> Vec<u8> {
        let Self { mut bytes, restarts, .. } = std::mem::replace(self, Self::new(self.interval));
        bytes.extend(restarts.iter().chain(&[restarts.len() as u32]).flat_map(|n| n.to_le_bytes()));
        append(file, &bytes, UNCOMPRESSED)
    }
}

fn append(file: &mut Vec<u8>, block: &[u8], compression: u8) -> Vec<u8> {
    let start = file.len();
    let mut block_handle = Vec::new();
    encode_varint(start as u64, &mut block_handle);
    encode_varint(block.len() as u64, &mut block_handle);
    file.extend(block.iter().chain(&[compression]));
    file.extend(mask(crc32c(&file[start..])).to_le_bytes());
    block_handle
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses a table with valid checksums, whose one block is listed `times` times.
    fn table_of(block: &[u8], compression: u8, times: usize) -> Result<Table> {
        let mut file = Vec::new();
        let mut index_block = BlockBuilder::new(1);
        let block_handle = append(&mut file, block, compression);
        (0..times).for_each(|_| index_block.add(b"z", &block_handle));
        let mut footer =
            [BlockBuilder::new(1).close(&mut file), index_block.close(&mut file)].concat();
        footer.resize(HANDLES_LEN, 0);
        parse(&[&file[..], &footer, &MAGIC].concat())
    }

    const TWO_KEYS: &[u8] = b"\x00\x02\x01abX\x01\x01\x01cY\0\0\0\0\x01\0\0\0";

    #[test]
    fn a_table_of_many_blocks_comes_back() {
        let entry = |n: usize| (format!("layer/{n}").into_bytes(), vec![n as u8; n % 300]);
        let table: Table = (0..5000).map(entry).chain([(vec![0xff; 2], vec![])]).collect();
        let file = emit(&table);
        assert!(file.len() > 2 * BLOCK_SIZE);
        assert_eq!(parse(&file).unwrap(), table);
    }

    #[test]
    fn compressed_blocks_are_read() {
        let packed = snap::raw::Encoder::new().compress_vec(TWO_KEYS).unwrap();
        let want = Table::from([(b"ab".into(), b"X".into()), (b"ac".into(), b"Y".into())]);
        assert_eq!(table_of(&packed, SNAPPY, 1).unwrap(), want);
    }

    #[test]
    fn a_small_file_cannot_ask_for_much_memory_or_time() {
        let refusal = |result: Result<Table>| result.unwrap_err().to_string();
        assert!(refusal(table_of(b"\xff\xff\xff\xff\x0f\0", SNAPPY, 1)).contains("cannot unpack"));
        assert!(refusal(table_of(TWO_KEYS, UNCOMPRESSED, 2)).contains("overlap"));
        let mut block = BlockBuilder::new(usize::MAX);
        (1..2000).for_each(|len| block.add(&vec![b'a'; len], b""));
        block.bytes.extend([0; 4]);
        assert!(refusal(table_of(&block.bytes, UNCOMPRESSED, 1)).contains("do not fit"));
    }
}
