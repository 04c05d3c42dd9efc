//! A temporary file name that one writer holds.
//!
//! The writer holds `flock` on the file, and the kernel releases the lock when the writer dies. So
//! anyone can tell a name that is in use from one that a killed writer left.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use tensorlane_base::Result;

use super::errors::os_error;
use super::exit::{Tracked, delay_exit};

/// Where a file system has no locks, a file that has not changed for this long counts as abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// A named file that this process has locked. The name is unlinked on drop.
pub struct LockedFile<'a> {
    folder: BorrowedFd<'a>,
    name: OsString,
    file: File,
    _tracked: Tracked,
}

impl<'a> LockedFile<'a> {
    /// Creates and locks an empty file at `name`. Returns `None` if a live writer holds that name.
    pub fn create(folder: BorrowedFd<'a>, name: &OsStr) -> Result<Option<Self>> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Self::new(folder, name, || Ok(fs::openat(folder, name, flags, Mode::from(0o666))?.into()))
    }

    /// As [`create`](Self::create), with the file that `make` puts at `name`. `make` must not
    /// replace an existing file.
    pub fn new(
        folder: BorrowedFd<'a>,
        name: &OsStr,
        make: impl FnOnce() -> Result<File, Errno>,
    ) -> Result<Option<Self>> {
        let _delay = delay_exit();
        remove_if_abandoned(folder, name);
        let file = match make() {
            Err(Errno::EXIST) => return Ok(None),
            made => made.map_err(os_error)?,
        };
        // Until we hold the lock, another writer may remove the file as abandoned.
        if try_lock(&file) == Err(Errno::WOULDBLOCK) || !is_named(&file, folder, name) {
            return Ok(None);
        }
        Ok(Some(Self { folder, name: name.into(), file, _tracked: Tracked::new(folder, name) }))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Its name, or ENOENT if the name no longer refers to this file.
    pub fn name(&self) -> Result<&OsStr, Errno> {
        is_named(&self.file, self.folder, &self.name).then_some(&*self.name).ok_or(Errno::NOENT)
    }
}

impl Drop for LockedFile<'_> {
    fn drop(&mut self) {
        let _ = self.name().and_then(|name| fs::unlinkat(self.folder, name, AtFlags::empty()));
    }
}

pub fn try_lock(file: &File) -> Result<(), Errno> {
    fs::flock(file, FlockOperation::NonBlockingLockExclusive)
}

fn is_named(file: &File, folder: BorrowedFd<'_>, name: &OsStr) -> bool {
    let identity = |stat: fs::Stat| (stat.st_dev, stat.st_ino);
    let named = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).map(identity);
    named.is_ok() && named == fs::fstat(file).map(identity)
}

/// Unlinks a temporary file if its writer has died.
pub fn remove_if_abandoned(folder: BorrowedFd<'_>, name: &OsStr) {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = |access| fs::openat(folder, name, flags | access, Mode::empty());
    // NFS locks only a file that is open for writing.
    let opened = match open(OFlags::WRONLY) {
        Err(Errno::ACCESS) => open(OFlags::RDONLY),
        opened => opened,
    };
    let Ok(file) = opened.map(File::from) else { return };
    let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
    let is_abandoned = match try_lock(&file) {
        Ok(()) => true,
        Err(Errno::WOULDBLOCK) => false,
        Err(_) => age().is_some_and(|age| age > ABANDONED_AFTER),
    };
    if is_abandoned && is_named(&file, folder, name) {
        let _ = fs::unlinkat(folder, name, AtFlags::empty());
    }
}
