//! Replacing a checkpoint so that, at every moment, either the old or the new one is complete.
//!
//! Renaming the index is the one atomic step, and a shard's file name includes the shard count. So
//! the new shards are written under a count that no existing file has, and then the index is
//! replaced. If the old shards already use the right count, a higher one is used, padded with empty
//! shards; the same files are then hard-linked under their proper names, and the index is replaced
//! again.
//!
//! Each state is an ordinary checkpoint, so a reader has nothing to recover, and TensorFlow can read
//! it too. The next save removes whatever a killed one has left.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use tensorlane_base::{Context, ErrorKind, Result, Wait, bail, ensure, error};

use super::index::{Index, MAX_STORED_SHARDS};
use super::store::{Store, index_path, locate, open_file, remove_folder_of, shard_path, split};
use crate::write::{
    LockedFile, TEMP_SUFFIX, TempFile, delay_exit, os_error, remove_if_abandoned, sync_folder,
};

/// How long a save waits for another of the same checkpoint to finish renaming its files.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const LOCK_POLL: Duration = Duration::from_millis(5);

/// The directory that a checkpoint is written to. If it was created here and is still empty, it is
/// removed on drop.
pub struct Destination<'a> {
    store: &'a dyn Store,
    prefix: &'a Path,
    folder: OwnedFd,
    made_folder: bool,
}

/// The bytes of a shard.
pub enum Shard<'a> {
    /// A temporary file that has been written and synced.
    New(TempFile<'a>),
    /// An existing file, which is linked or copied and left in place.
    Existing(PathBuf),
}

impl<'a> Destination<'a> {
    /// Creates the directory of `prefix` if it is missing but, like TensorFlow, not its parents.
    pub fn open(store: &'a dyn Store, prefix: &'a Path) -> Result<Self> {
        let made_folder = match locate(store, prefix) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let folder = split(prefix).0.components().as_path();
                let (above, name) = locate(store, folder)?;
                match fs::mkdirat(above, name, Mode::from(0o777)) {
                    Ok(()) => true,
                    // The shards of one checkpoint are written at the same time.
                    Err(Errno::EXIST) => false,
                    Err(errno) => return Err(os_error(errno).context(folder.display())),
                }
            }
            located => located.map(|_| false)?,
        };
        Ok(Self { store, prefix, folder: locate(store, prefix)?.0, made_folder })
    }

    /// Creates a temporary file for `path`, has `fill` write its `len` bytes, and syncs it.
    pub fn write_temp(
        &self,
        path: &Path,
        len: usize,
        fill: impl FnOnce(&std::fs::File) -> Result<()>,
    ) -> Result<TempFile<'_>> {
        let write = || -> Result<_> {
            let temp = TempFile::new(self.folder.as_fd(), split(path).1, len)?;
            fill(temp.file())?;
            temp.file().sync_all()?;
            Ok(temp)
        };
        write().context(|| path.display())
    }

    /// Installs `index` and `shards` as the checkpoint. After a failure, either the old or the new
    /// one is complete.
    pub fn commit(&self, index: &Index, shards: Vec<Shard<'_>>) -> Result<()> {
        let count = shards.len();
        let _lock = self.lock()?;
        let _delay = delay_exit();
        self.exists(&index_path(self.prefix))?;
        let free = self.first_free_count(count)?;
        self.switch_to(index, shards, free)?;
        if free != count {
            self.remove_shards(count);
            let placed = |shard| Shard::Existing(shard_path(self.prefix, shard, free));
            self.switch_to(index, (0..count).map(placed).collect(), count)?;
            self.remove_shards(free);
        }
        Ok(())
    }

    /// Takes a lock file, so that a concurrent save of this checkpoint cannot remove our shards.
    fn lock(&self) -> Result<LockedFile<'_>> {
        let name = OsString::from_iter([split(self.prefix).1, ".tensorlane-lock".as_ref()]);
        let path = split(self.prefix).0.join(&name);
        let wait = Wait::within(LOCK_TIMEOUT);
        loop {
            let created =
                LockedFile::create(self.folder.as_fd(), &name).context(|| path.display())?;
            if let Some(locked) = created {
                return Ok(locked);
            }
            ensure!(
                wait.check().is_ok(),
                DeadlineExceeded,
                "another save has held {} for {LOCK_TIMEOUT:?}; if none is running, remove that file",
                path.display()
            );
            thread::sleep(LOCK_POLL);
        }
    }

    /// Whether `path` exists. Fails if it is anything but a regular file or a symlink.
    fn exists(&self, path: &Path) -> Result<bool> {
        let stat = match fs::statat(&self.folder, split(path).1, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(false),
            stat => stat.map_err(os_error).context(|| path.display())?,
        };
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile | FileType::Symlink => Ok(true),
            _ => bail!(FailedPrecondition, "{} is a folder, a pipe or a device", path.display()),
        }
    }

    /// The smallest shard count, from `least` up, that no existing file's name uses.
    fn first_free_count(&self, least: usize) -> Result<usize> {
        for count in least..=MAX_STORED_SHARDS {
            let mut is_taken = false;
            for shard in 0..count {
                is_taken |= self.exists(&shard_path(self.prefix, shard, count))?;
            }
            if !is_taken {
                return Ok(count);
            }
        }
        let prefix = self.prefix.display();
        Err(error!(ResourceExhausted, "{prefix} has too many shards left by killed saves"))
    }

    /// Installs `shards`, padded with empty ones to `count`, and then an index for them.
    fn switch_to(&self, index: &Index, shards: Vec<Shard<'_>>, count: usize) -> Result<()> {
        let path = index_path(self.prefix);
        let bytes = index.encode(count)?;
        let index = self.write_temp(&path, bytes.len(), |mut file| Ok(file.write_all(&bytes)?))?;
        let mut shards = shards.into_iter();
        let placed = (0..count).try_for_each(|number| {
            let path = shard_path(self.prefix, number, count);
            match shards.next() {
                Some(Shard::New(temp)) => self.place(temp, &path),
                Some(Shard::Existing(from)) => self.link_or_copy(&from, &path),
                None => self.place(self.write_temp(&path, 0, |_| Ok(()))?, &path),
            }
        });
        placed.inspect_err(|_| self.remove_shards(count))?;
        // The shards' names must be durable before the index that refers to them.
        sync_folder(self.folder.as_fd());
        let replaced = index.replace(split(&path).1).context(|| path.display());
        replaced.inspect_err(|_| self.remove_shards(count))?;
        sync_folder(self.folder.as_fd());
        self.remove_leftovers(count);
        Ok(())
    }

    fn place(&self, temp: TempFile<'_>, path: &Path) -> Result<()> {
        let is_new = temp.create(self.folder.as_fd(), split(path).1).context(|| path.display())?;
        ensure!(is_new, AlreadyExists, "another program is writing {}", path.display());
        Ok(())
    }

    fn link_or_copy(&self, from: &Path, to: &Path) -> Result<()> {
        let (folder, name) = locate(self.store, from)?;
        if fs::linkat(folder, name, &self.folder, split(to).1, AtFlags::empty()).is_ok() {
            return Ok(());
        }
        // The file system has no hard links, or the source is on another file system.
        let (source, len) = open_file(self.store, from).context(|| from.display())?;
        let copy = |mut file: &std::fs::File| {
            io::copy(&mut source.take(len as u64), &mut file)?;
            Ok(())
        };
        self.place(self.write_temp(to, len, copy)?, to)
    }

    fn remove_shards(&self, count: usize) {
        for shard in 0..count {
            let path = shard_path(self.prefix, shard, count);
            let _ = fs::unlinkat(&self.folder, split(&path).1, AtFlags::empty());
        }
    }

    /// Removes shards with any count but `kept`, and the temporary files of killed saves.
    fn remove_leftovers(&self, kept: usize) {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let listing = fs::openat(&self.folder, ".", flags, Mode::empty()).and_then(Dir::new);
        let stem = split(self.prefix).1.as_bytes();
        for entry in listing.into_iter().flatten().map_while(Result::ok) {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let suffix = name.as_bytes().strip_prefix(stem).and_then(|it| str::from_utf8(it).ok());
            let Some(suffix) = suffix else { continue };
            match suffix.split_once(TEMP_SUFFIX) {
                Some((own, _)) if own == ".index" || count_in(own).is_some() => {
                    remove_if_abandoned(self.folder.as_fd(), name);
                }
                None if count_in(suffix).is_some_and(|count| count != kept) => {
                    let _ = fs::unlinkat(&self.folder, name, AtFlags::empty());
                }
                _ => {}
            }
        }
    }
}

/// The number of shards, if `suffix` is exactly what a shard's name adds to its prefix.
fn count_in(suffix: &str) -> Option<usize> {
    let (shard, count) = suffix.strip_prefix(".data-")?.split_once("-of-")?;
    let shard = shard.parse().ok()?;
    let count = count.parse().ok()?;
    (shard_path("".as_ref(), shard, count).as_os_str() == suffix).then_some(count)
}

impl Drop for Destination<'_> {
    fn drop(&mut self) {
        if self.made_folder {
            remove_folder_of(self.store, self.prefix);
        }
    }
}
