//! Checkpoints, models and arrays.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, OFlags, memfd_create};
use tensorlane_base::Result;
use tensorlane_formats::checkpoint::{Reader, Slice, Store};
use tensorlane_formats::saved_model::SavedModel;
use tensorlane_formats::{npy, proto, read_graph, safetensors};
use tensorlane_tensor::Heap;

/// The repository's files under `folders` that have one of `endings`, in order.
pub fn find(folders: &[&str], endings: &[&str]) -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let walk = |folder| walkdir::WalkDir::new(root.join(folder)).sort_by_file_name();
    let paths = folders.iter().flat_map(walk).map(|it| it.unwrap().into_path());
    paths
        .filter(|it| it.extension().is_some_and(|it| endings.iter().any(|end| it == *end)))
        .collect()
}

pub fn contents(folders: &[&str], endings: &[&str]) -> Vec<Vec<u8>> {
    find(folders, endings).into_iter().map(|it| fs::read(it).unwrap()).collect()
}

/// A file that is on no disk, and its path while it is open.
fn in_memory(bytes: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path.into())
}

pub fn array(bytes: &[u8]) -> bool {
    let (_file, path) = in_memory(bytes);
    npy::read(&path, &Heap).is_ok() | safetensors::read(&path, &Heap).is_ok()
}

pub fn arrays() -> Vec<Vec<u8>> {
    contents(&["tests/data"], &["npy", "safetensors"])
}

/// As a GraphDef or a SavedModel, binary or text, and as one of the debugger's events.
pub fn model(bytes: &[u8]) -> bool {
    let (_file, path) = in_memory(bytes);
    let mut is_accepted = false;
    for name in ["saved_model.pb", "saved_model.pbtxt"] {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(&path, folder.path().join(name)).unwrap();
        is_accepted |= SavedModel::read(folder.path(), &["serve"]).is_ok();
    }
    is_accepted | read_graph(&path).is_ok() | proto::decode_event(bytes.into()).is_ok()
}

pub fn models() -> Vec<Vec<u8>> {
    contents(&["tests/data", "dataflow/formats/tests"], &["pb", "pbtxt"])
}

/// An index, and what stands for each of its shards.
struct Checkpoint<'a>(&'a [u8], &'a [u8]);

impl Store for Checkpoint<'_> {
    fn open(&self, path: &Path, _: OFlags) -> Result<OwnedFd> {
        let is_index = path.extension().is_some_and(|it| it == "index");
        let (_file, path) = in_memory(if is_index { self.0 } else { self.1 });
        Ok(File::open(path)?.into())
    }
}

/// The bytes are a shard's length, the shard and the index. Under the fuzzer no checksum is compared.
pub fn checkpoint(bytes: &[u8]) -> bool {
    let split = |(len, rest): (&[u8; 2], _)| {
        <[u8]>::split_at_checked(rest, u16::from_le_bytes(*len).into())
    };
    let Some((shard, index)) = bytes.split_first_chunk().and_then(split) else { return false };
    let store = Checkpoint(index, shard);
    let Ok(reader) = Reader::open(&store, Path::new("model")) else { return false };
    let read = |name: &[u8]| {
        let whole = reader.read(name, None, &Heap)?;
        let (dims, extents): (Vec<_>, Vec<_>) = whole
            .shape()
            .iter()
            .map(|dim| (dim.to_string(), format!("{},{}", dim / 2, dim - dim / 2)))
            .unzip();
        let slice = Slice::parse(format!("{} {}", dims.join(" "), extents.join(":")).as_bytes());
        reader.read(name, slice.ok().flatten().as_ref(), &Heap)
    };
    reader.keys().filter(|name| read(name).is_ok()).count() > 0
}

pub fn checkpoints() -> Vec<Vec<u8>> {
    let seed = |index: PathBuf| {
        let shard = |count| fs::read(index.with_extension(format!("data-00000-of-0000{count}")));
        let shard = shard(1).or(shard(2)).unwrap();
        [&(shard.len() as u16).to_le_bytes()[..], &shard, &fs::read(index).unwrap()].concat()
    };
    find(&["dataflow/formats/tests"], &["index"]).into_iter().map(seed).collect()
}
