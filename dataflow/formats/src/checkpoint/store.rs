//! A checkpoint's files: their names, and reaching them through a [`Store`].
//!
//! Only the store resolves paths. Everything else acts on one name in a directory that the store
//! opened, and never follows a symlink. So a store that restricts what it opens restricts all
//! access.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use tensorlane_base::{Context, Result, ensure};

use crate::write::os_error;

/// Opens paths, and so decides which may be used.
pub trait Store {
    /// Opens a file or a folder that exists.
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd>;
}

/// A store with no restrictions.
pub struct FileSystem;

impl Store for FileSystem {
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        fs::open(path, flags, Mode::empty()).map_err(os_error)
    }
}

pub fn index_path(prefix: &Path) -> PathBuf {
    suffixed(prefix, ".index")
}

pub fn shard_path(prefix: &Path, shard: usize, shards: usize) -> PathBuf {
    suffixed(prefix, &format!(".data-{shard:05}-of-{shards:05}"))
}

fn suffixed(prefix: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([prefix.as_os_str(), suffix.as_ref()]).into()
}

/// Splits a path at its last slash, without normalising it.
pub fn split(path: &Path) -> (&Path, &OsStr) {
    let bytes = path.as_os_str().as_bytes();
    let (folder, name) = match bytes.iter().rposition(|&byte| byte == b'/') {
        Some(at) => (&bytes[..at.max(1)], &bytes[at + 1..]),
        None => (&b"."[..], bytes),
    };
    (Path::new(OsStr::from_bytes(folder)), OsStr::from_bytes(name))
}

/// Opens a regular file for reading, and returns its length too.
pub fn open_file(store: &dyn Store, path: &Path) -> Result<(File, usize)> {
    // Without `O_NONBLOCK`, opening a FIFO would block.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(store.open(path, flags)?);
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), FailedPrecondition, "this is a folder, a pipe or a device");
    Ok((file, metadata.len() as usize))
}

/// Whether two paths lead to one file.
pub fn same_file(store: &dyn Store, a: &Path, b: &Path) -> Result<bool> {
    let identity = |path| -> Result<_> {
        let metadata = open_file(store, path)?.0.metadata()?;
        Ok((metadata.dev(), metadata.ino()))
    };
    Ok(identity(a)? == identity(b)?)
}

/// The folder that holds `path`, and its name there.
pub fn locate<'a>(store: &dyn Store, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
    let (folder, name) = split(path);
    let opened = store.open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
    Ok((opened.context(|| folder.display())?, name))
}

fn unlink(store: &dyn Store, path: &Path, flags: AtFlags) {
    if let Ok((folder, name)) = locate(store, path) {
        let _ = fs::unlinkat(folder, name, flags);
    }
}

/// Removes a file if it can.
pub fn remove(store: &dyn Store, path: &Path) {
    unlink(store, path, AtFlags::empty());
}

/// Removes the folder that holds `path` if that is empty.
pub fn remove_folder_of(store: &dyn Store, path: &Path) {
    unlink(store, split(path).0.components().as_path(), AtFlags::REMOVEDIR);
}
