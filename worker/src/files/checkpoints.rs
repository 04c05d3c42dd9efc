//! The ops that save, restore and merge checkpoints.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tensorlane_base::{Result, ensure};
use tensorlane_formats::checkpoint::{self, Item, Merge, Reader, Slice};
use tensorlane_graph::Node;
use tensorlane_kernels::Built;
use tensorlane_tensor::{DType, Tensor};

use super::access::Files;
use super::closure::{closure, one_string, split};

/// Linux's longest path, in bytes.
const MAX_PATH: usize = 4096;

/// A cost of `u64::MAX` sends a kernel to a blocking thread.
fn blocking(_: &[Tensor]) -> u64 {
    u64::MAX
}

fn path(bytes: &[u8]) -> Result<&Path> {
    let len = bytes.len();
    ensure!(
        len < MAX_PATH,
        InvalidArgument,
        "a path has {len} bytes; the most is {}",
        MAX_PATH - 1
    );
    let path = Path::new(OsStr::from_bytes(bytes));
    ensure!(!bytes.contains(&0), InvalidArgument, "the path {path:?} holds a zero byte");
    // A URL would otherwise pass for a relative path.
    let is_scheme = |word: &[u8]| !word.is_empty() && word.iter().all(u8::is_ascii_alphanumeric);
    let Some(at) =
        bytes.windows(3).position(|it| it == b"://").filter(|&at| is_scheme(&bytes[..at]))
    else {
        return Ok(path);
    };
    let local = bytes.starts_with(b"file:///");
    ensure!(local, Unimplemented, "{path:?} is not a local file, and no others are supported");
    Ok(Path::new(OsStr::from_bytes(&bytes[at + 3..])))
}

type Part<'a> = (&'a [u8], Option<Slice>);

/// The name and the slice of each of an op's `count` tensors.
fn parts<'a>(names: &'a Tensor, slices: &Tensor, count: usize) -> Result<Vec<Part<'a>>> {
    for (what, list) in [("tensor_names", names), ("shape_and_slices", slices)] {
        let fits = list.shape() == [count];
        ensure!(fits, InvalidArgument, "{what} must list {count} strings, but is {list:?}");
    }
    let pairs = names.strings()?.zip(slices.strings()?);
    pairs.map(|(name, slice)| Ok((name, Slice::parse(slice)?))).collect()
}

pub fn save(files: Files) -> Built {
    closure(blocking, move |inputs, _| {
        let ([prefix, names, slices], tensors) = split(inputs)?;
        let parts = parts(names, slices, tensors.len())?.into_iter().zip(tensors);
        let items: Vec<_> =
            parts.map(|((name, slice), tensor)| Item { name, slice, tensor }).collect();
        checkpoint::write(&files, path(one_string(prefix, "prefix")?)?, &items)?;
        Ok(Vec::new())
    })
}

pub fn restore(node: &Node, files: Files) -> Built {
    let dtypes: Vec<DType> = node.attrs.get("dtypes")?;
    closure(blocking, move |inputs, memory| {
        let ([prefix, names, slices], _) = split(inputs)?;
        let parts = parts(names, slices, dtypes.len())?;
        let reader = Reader::open(&files, path(one_string(prefix, "prefix")?)?)?;
        for ((name, _), &dtype) in parts.iter().zip(&dtypes) {
            let stored = reader.dtype(name)?;
            let name = String::from_utf8_lossy(name);
            ensure!(
                stored == dtype,
                InvalidArgument,
                "tensor '{name:.300}' is expected as {dtype}, but the checkpoint has {stored}"
            );
        }
        parts.iter().map(|(name, slice)| reader.read(name, slice.as_ref(), memory)).collect()
    })
}

pub fn merge(node: &Node, files: Files) -> Built {
    let how = Merge {
        remove_folders: node.attrs.get_or("delete_old_dirs", true)?,
        allow_missing: node.attrs.get_or("allow_missing_files", false)?,
    };
    closure(blocking, move |inputs, _| {
        let ([sources, prefix], _) = split(inputs)?;
        let most = checkpoint::MAX_SHARDS;
        ensure!(
            sources.shape().len() == 1 && sources.len() <= most,
            InvalidArgument,
            "checkpoint_prefixes must be a list of up to {most}, but is {sources:?}"
        );
        let sources: Vec<_> = sources.strings()?.map(path).collect::<Result<_>>()?;
        let prefix = path(one_string(prefix, "destination_prefix")?)?;
        checkpoint::merge(&files, &sources, prefix, how)?;
        Ok(Vec::new())
    })
}
