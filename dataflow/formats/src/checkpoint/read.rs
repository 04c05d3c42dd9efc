//! Reading tensors, whole or in part, however they were sliced when saved.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tensorlane_base::{Context, Error, Result, bail, ensure, error};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

use super::data::{self, EntryReader};
use super::index::{Entry, Index, show};
use super::slice::Slice;
use super::store::{Store, open_file, shard_path};
use crate::proto::{dtype_from_proto, shape_from_proto};
use crate::read::{normalise_bools, reserve_strings};

/// An open checkpoint.
pub struct Reader<'a> {
    store: &'a dyn Store,
    prefix: &'a Path,
    index: Index,
}

/// A stored tensor or slice, whose entry fits its shape and its shard.
struct Part<'a> {
    slice: Slice,
    entry: &'a Entry,
}

impl<'a> Reader<'a> {
    /// Reads and checks the index of the checkpoint at `prefix`.
    pub fn open(store: &'a dyn Store, prefix: &'a Path) -> Result<Self> {
        Ok(Self { store, prefix, index: Index::read(store, prefix)? })
    }

    /// The names of its tensors, and the keys of their slices.
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.index.entries.keys().map(Vec::as_slice)
    }

    /// The dtype of the tensor `name`.
    pub fn dtype(&self, name: &[u8]) -> Result<DType> {
        dtype_from_proto(self.entry(name)?.dtype).context(|| self.about(name))
    }

    /// The tensor `name`, or a slice of it. Each stored slice that is touched is verified whole.
    pub fn read(
        &self,
        name: &[u8],
        slice: Option<&Slice>,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let entry = self.entry(name)?;
        let dtype = self.dtype(name)?;
        let read = || {
            let all = Slice::all(shape(entry)?);
            let wanted = slice.unwrap_or(&all);
            let stored = all.whole();
            let fits = wanted.whole() == stored;
            ensure!(fits, InvalidArgument, "{wanted} does not match the stored shape {stored}");
            let parts = self.parts(name, entry, wanted)?;
            self.check_sizes(&parts, dtype)?;
            match dtype.size() {
                Some(width) => self.numbers(&parts, wanted, dtype, width, memory),
                None => self.strings(&parts, wanted, memory),
            }
        };
        read().context(|| self.about(name))
    }

    fn about(&self, name: &[u8]) -> String {
        format!("tensor {} of {}", show(name), self.prefix.display())
    }

    /// The error uses TensorFlow's wording, since people search for it.
    fn entry(&self, name: &[u8]) -> Result<&Entry> {
        self.index.entries.get(name).ok_or_else(|| {
            let name = String::from_utf8_lossy(name);
            let prefix = self.prefix.display();
            error!(NotFound, "Key {name:.300} not found in checkpoint {prefix}")
        })
    }

    /// The stored parts that cover `wanted`. Each of its elements is in exactly one.
    fn parts<'e>(&'e self, name: &[u8], entry: &'e Entry, wanted: &Slice) -> Result<Vec<Part<'e>>> {
        let whole = wanted.whole();
        if entry.slices.is_empty() {
            return Ok(vec![Part { slice: Slice::all(whole.clone()), entry }]);
        }
        let mut parts: Vec<Part<'_>> = Vec::new();
        for listed in &entry.slices {
            let slice = Slice::new(whole.clone(), listed.extent.clone()).map_err(damage)?;
            if !slice.intersects(wanted) {
                continue;
            }
            let Some(own) = self.index.entries.get(&slice.key(name)) else {
                bail!(DataLoss, "the slice {slice} is listed, but not stored");
            };
            let alike = own.dtype == entry.dtype && *shape(own)? == slice.dims();
            ensure!(alike, DataLoss, "the slice {slice} is stored with another dtype or shape");
            if let Some(other) = parts.iter().find(|other| other.slice.intersects(&slice)) {
                bail!(DataLoss, "the stored slices {slice} and {} overlap", other.slice);
            }
            parts.push(Part { slice, entry: own });
        }
        let found: usize = parts.iter().map(|part| part.slice.overlap(wanted)).sum();
        let count = wanted.overlap(wanted);
        ensure!(
            found == count,
            InvalidArgument,
            "the stored slices hold only {found} of the {count} elements in {wanted}"
        );
        Ok(parts)
    }

    /// Checks the parts' sizes against the lengths of their files, which thus bound what is
    /// allocated.
    fn check_sizes(&self, parts: &[Part<'_>], dtype: DType) -> Result<()> {
        let mut claimed = BTreeMap::new();
        for Part { slice, entry } in parts {
            let count = slice.overlap(slice);
            let offset = entry.offset;
            let size = entry.size;
            let possible = usize::try_from(size).is_ok_and(|size| match dtype.size() {
                Some(width) => count.checked_mul(width) == Some(size),
                None => size >= data::least_for_strings(count),
            });
            ensure!(possible, DataLoss, "{size} bytes cannot hold {count} elements of {dtype}");
            ensure!(offset >= 0, DataLoss, "it starts at byte {offset}");
            let path = self.shard(entry);
            let (_, len) = open_file(self.store, &path).context(|| path.display())?;
            let total: &mut usize = claimed.entry(entry.shard_id).or_default();
            *total += size as usize;
            let need = (offset as usize + size as usize).max(*total);
            let path = path.display();
            ensure!(need <= len, DataLoss, "{path} is cut short: it has {len} bytes of {need}");
        }
        Ok(())
    }

    fn shard(&self, entry: &Entry) -> PathBuf {
        shard_path(self.prefix, entry.shard_id as usize, self.index.shards)
    }

    fn stream(&self, entry: &Entry) -> Result<EntryReader> {
        let (file, _) = open_file(self.store, &self.shard(entry))?;
        EntryReader::new(file, entry.offset as usize, entry.size as usize)
    }

    fn numbers(
        &self,
        parts: &[Part<'_>],
        wanted: &Slice,
        dtype: DType,
        width: usize,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let shape = Shape::new(&wanted.dims())?;
        let mut buffer = BufferMut::new(memory, shape.bytes(dtype)?)?;
        for Part { slice, entry } in parts {
            let mut stream = self.stream(entry)?;
            slice.runs(wanted, &mut |from, to, len| {
                stream.read(from * width, &mut buffer[to * width..][..len * width])
            })?;
            stream.verify(entry.crc32c)?;
        }
        if dtype == DType::Bool {
            normalise_bools(&mut buffer);
        }
        raw::from_parts(dtype, shape, buffer.freeze())
    }

    fn strings(
        &self,
        parts: &[Part<'_>],
        wanted: &Slice,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let load = |Part { entry, .. }: &Part<'_>| {
            let mut bytes = BufferMut::new(memory, entry.size as usize)?;
            self.stream(entry)?.read(0, &mut bytes)?;
            Ok(bytes)
        };
        let stored: Vec<_> = parts.iter().map(load).collect::<Result<_>>()?;
        let count = wanted.overlap(wanted);
        let mut strings = reserve_strings(count)?;
        strings.resize(count, &[]);
        for (Part { slice, entry }, bytes) in parts.iter().zip(&stored) {
            let own = data::strings(bytes, slice.overlap(slice), entry.crc32c)?;
            slice.runs(wanted, &mut |from, to, len| {
                strings[to..][..len].copy_from_slice(&own[from..][..len]);
                Ok(())
            })?;
        }
        raw::from_strings(memory, &wanted.dims(), &strings)
    }
}

fn shape(entry: &Entry) -> Result<Shape> {
    entry.shape.as_ref().map_or_else(|| Ok(Shape::default()), shape_from_proto).map_err(damage)
}

fn damage(why: Error) -> Error {
    error!(DataLoss, "its entry is damaged ({why})")
}
