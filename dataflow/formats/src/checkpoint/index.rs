//! A checkpoint's index: its header, and an entry for each tensor or slice.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use prost::Message;
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Context, Result, bail, ensure, error};

use super::store::{Store, index_path, open_file};
use super::table::{self, MAX_INDEX_BYTES, Table};
use crate::proto::bundle_header_proto::Endianness;
use crate::proto::{BundleEntryProto, BundleHeaderProto, VersionDef};
use crate::read::reserve;

/// The most shards, which is what the five digits in their names can count.
pub const MAX_SHARDS: usize = 99_999;
/// While a checkpoint is being replaced, empty shards may be added to it.
pub const MAX_STORED_SHARDS: usize = MAX_SHARDS + 100;
/// The most slices of one tensor.
pub const MAX_SLICES: usize = 16_384;

/// The version of the format, of which there has been only one.
const VERSION: i32 = 1;

pub type Entry = BundleEntryProto;

#[derive(Default)]
pub struct Index {
    pub shards: usize,
    pub entries: BTreeMap<Vec<u8>, Entry>,
}

impl Index {
    pub fn read(store: &dyn Store, prefix: &Path) -> Result<Self> {
        let path = index_path(prefix);
        let read = || {
            let (file, len) = open_file(store, &path)?;
            let mut bytes = reserve(check_len(len)?)?;
            file.take(len as u64).read_to_end(&mut bytes)?;
            Self::decode(table::parse(&bytes)?)
        };
        read().context(|| path.display())
    }

    fn decode(mut table: Table) -> Result<Self> {
        let header = table.remove(&b""[..]).and_then(|it| BundleHeaderProto::decode(&*it).ok());
        let header = header.ok_or_else(|| error!(DataLoss, "the header is missing or damaged"))?;
        let little = header.endianness == Endianness::Little as i32;
        ensure!(little, Unimplemented, "a big-endian machine wrote this checkpoint");
        let version = header.version.unwrap_or_default();
        let known = version.min_consumer <= VERSION && !version.bad_consumers.contains(&VERSION);
        ensure!(known, Unimplemented, "this is version {} of the format", version.producer);
        let shards = header.num_shards;
        let possible = (0..=MAX_STORED_SHARDS as i32).contains(&shards);
        ensure!(possible, DataLoss, "the header counts {shards} shards; the most is {MAX_SHARDS}");

        let entries = table.into_iter().map(|(key, value)| match Entry::decode(&*value) {
            Ok(entry) if entry.slices.len() > MAX_SLICES => {
                bail!(DataLoss, "{} has more than {MAX_SLICES} slices", show(&key))
            }
            Ok(entry) if (0..shards).contains(&entry.shard_id) => Ok((key, entry)),
            _ => bail!(DataLoss, "the entry of {} is damaged", show(&key)),
        });
        Ok(Self { shards: shards as usize, entries: entries.collect::<Result<_>>()? })
    }

    /// Adds an entry. Two entries of one name are merged if both list slices of the same tensor.
    pub fn add(&mut self, key: Vec<u8>, entry: Entry) -> Result<()> {
        ensure!(!key.is_empty(), InvalidArgument, "a tensor in a checkpoint needs a name");
        let Some(known) = self.entries.get_mut(&key) else {
            self.entries.insert(key, entry);
            return Ok(());
        };
        let name = show(&key);
        let sliced = !known.slices.is_empty() && !entry.slices.is_empty();
        ensure!(sliced, InvalidArgument, "duplicate key {name}");
        let alike = (known.dtype, &known.shape) == (entry.dtype, &entry.shape);
        ensure!(alike, InvalidArgument, "the slices of {name} differ in dtype or shape");
        known.slices.extend(entry.slices);
        let fits = known.slices.len() <= MAX_SLICES;
        ensure!(fits, InvalidArgument, "{name} has more than {MAX_SLICES} slices");
        Ok(())
    }

    /// Encodes the index file of a checkpoint with this many shards.
    pub fn encode(&self, shards: usize) -> Result<Vec<u8>> {
        let header = BundleHeaderProto {
            num_shards: shards as i32,
            endianness: Endianness::Little as i32,
            version: Some(VersionDef { producer: VERSION, ..VersionDef::default() }),
        };
        let entries = self.entries.iter().map(|(key, entry)| (key.clone(), entry.encode_to_vec()));
        let bytes = table::emit(&entries.chain([(Vec::new(), header.encode_to_vec())]).collect());
        check_len(bytes.len()).map(|_| bytes)
    }
}

fn check_len(len: usize) -> Result<usize> {
    let size = show_bytes(len);
    let most = show_bytes(MAX_INDEX_BYTES);
    ensure!(len <= MAX_INDEX_BYTES, InvalidArgument, "the index takes {size}; the most is {most}");
    Ok(len)
}

/// A key, as errors quote it.
pub fn show(key: &[u8]) -> String {
    format!("'{}'", String::from_utf8_lossy(&key[..key.len().min(300)]))
}

#[cfg(test)]
mod tests {
    use tensorlane_base::ErrorKind;
    use tensorlane_tensor::{Heap, Tensor};

    use super::super::{FileSystem, Item, Reader, Slice, write};
    use super::*;
    use crate::proto::tensor_slice_proto::Extent;

    /// Saves `v` in two halves, corrupts the index with `lie` under valid checksums, and reads it
    /// back.
    fn read_after(tensor: &Tensor, lie: fn(&mut Entry)) -> Result<Tensor> {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("model");
        let half = |text| Item { name: b"v", slice: Slice::parse(text).unwrap(), tensor };
        write(&FileSystem, &prefix, &[half(b"4 0,2"), half(b"4 2,2")]).unwrap();
        let mut index = Index::read(&FileSystem, &prefix).unwrap();
        index.entries.values_mut().for_each(lie);
        std::fs::write(index_path(&prefix), index.encode(1).unwrap()).unwrap();
        Reader::open(&FileSystem, &prefix)?.read(b"v", None, &Heap)
    }

    fn resize(entry: &mut Entry, size: i64) {
        entry.shape.as_mut().unwrap().dim[0].size = size;
    }

    #[test]
    fn entries_that_lie_are_refused_before_anything_is_allocated() {
        let lies: [fn(&mut Entry); 12] = [
            |entry| entry.offset = -1,
            |entry| entry.offset = i64::MAX,
            |entry| entry.size = -1,
            |entry| entry.size = 1 << 50,
            |entry| entry.size -= 1,
            |entry| entry.shard_id = 1,
            |entry| entry.dtype += i32::from(entry.slices.is_empty()),
            |entry| resize(entry, -1),
            |entry| resize(entry, 1 << 50),
            |entry| entry.slices.iter_mut().for_each(|it| it.extent.push(Extent::default())),
            |entry| entry.slices.iter_mut().for_each(|it| it.extent[0].start = i64::MAX),
            |entry| entry.slices.iter_mut().for_each(|it| it.extent[0].length = Some(1)),
        ];
        let numbers = Tensor::from_slice([2], &[1.0f32, 2.0]).unwrap();
        for tensor in [numbers, Tensor::from_strings([2], &["a", "bc"]).unwrap()] {
            assert_eq!(read_after(&tensor, |_| ()).unwrap().shape(), [4]);
            for (number, lie) in lies.into_iter().enumerate() {
                let error = read_after(&tensor, lie).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::DataLoss, "lie {number}: {error}");
            }
        }
    }
}
