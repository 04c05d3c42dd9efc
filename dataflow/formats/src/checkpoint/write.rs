//! Writing a checkpoint of one shard.

use std::io::{BufWriter, Write};
use std::path::Path;

use tensorlane_base::{Result, ensure};
use tensorlane_tensor::Tensor;

use super::commit::{Destination, Shard};
use super::data;
use super::index::{Entry, Index, show};
use super::slice::Slice;
use super::store::{Store, shard_path};
use crate::proto::shape_to_proto;

/// A tensor to save.
pub struct Item<'a> {
    /// Its name in the checkpoint.
    pub name: &'a [u8],
    /// The slice of the named tensor that this is, or `None` for all of it.
    pub slice: Option<Slice>,
    /// Its elements.
    pub tensor: &'a Tensor,
}

/// Writes a checkpoint at `prefix`, making its folder if that is missing.
///
/// If it fails or is killed, either the old checkpoint or the new one is complete.
pub fn write(store: &dyn Store, prefix: &Path, items: &[Item<'_>]) -> Result<()> {
    let destination = Destination::open(store, prefix)?;
    let mut index = Index { shards: 1, ..Index::default() };
    let len = items.iter().map(|item| data::stored_len(item.tensor)).sum();
    let shard = destination.write_temp(&shard_path(prefix, 0, 1), len, |file| {
        let mut out = BufWriter::new(file);
        let mut offset = 0;
        for item in items {
            let key = key(item, &mut index)?;
            let (size, crc32c) = data::emit(item.tensor, &mut out)?;
            let size = size as i64;
            let described = describe(item.tensor, item.tensor.shape());
            index.add(key, Entry { offset, size, crc32c, ..described })?;
            offset += size;
        }
        Ok(out.flush()?)
    })?;
    destination.commit(&index, vec![Shard::New(shard)])
}

fn describe(tensor: &Tensor, dims: &[usize]) -> Entry {
    Entry { dtype: tensor.dtype() as i32, shape: Some(shape_to_proto(dims)), ..Entry::default() }
}

/// The key of an item's elements. A slice is also listed under its tensor's name.
fn key(Item { name, slice, tensor }: &Item<'_>, index: &mut Index) -> Result<Vec<u8>> {
    let Some(slice) = slice else { return Ok(name.to_vec()) };
    let fits = slice.dims() == tensor.shape();
    ensure!(fits, InvalidArgument, "{}: {tensor:?} does not match the slice {slice}", show(name));
    if tensor.shape() == &**slice.whole() {
        return Ok(name.to_vec());
    }
    let listing = Entry { slices: vec![slice.to_proto()], ..describe(tensor, slice.whole()) };
    index.add(name.to_vec(), listing)?;
    Ok(slice.key(name))
}
