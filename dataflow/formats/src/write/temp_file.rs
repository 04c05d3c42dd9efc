//! A temporary file that gets its final name only once it is complete.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tensorlane_base::{Result, error};
use tensorlane_os::limits::check_file_size;

use super::errors::os_error;
use super::exit::delay_exit;
use super::locked_file::{LockedFile, remove_if_abandoned, try_lock};

/// The suffix of a temporary name, which a number follows.
pub const TEMP_SUFFIX: &str = ".tensorlane-draft-";
/// The most concurrent writers of one file name.
const MAX_WRITERS: usize = 1024;
/// A longer name is truncated, to leave room for the suffix.
const MAX_STEM: usize = 220;

/// A new file in a directory. Dropping it before it is named leaves the directory unchanged.
///
/// It acts on single names in that directory, and never follows a symlink.
pub struct TempFile<'a> {
    folder: BorrowedFd<'a>,
    stem: OsString,
    file: Backing<'a>,
}

enum Backing<'a> {
    /// From `O_TMPFILE`. The kernel frees it if the process dies.
    Unnamed(File),
    /// For file systems without `O_TMPFILE`, such as NFS.
    Named(LockedFile<'a>),
}

impl<'a> TempFile<'a> {
    /// An empty file, in which `len` bytes may be written. Any temporary name starts with `stem`.
    pub fn new(folder: BorrowedFd<'a>, stem: &OsStr, len: usize) -> Result<Self> {
        check_file_size(len)?;
        let stem = OsStr::from_bytes(&stem.as_bytes()[..stem.len().min(MAX_STEM)]);
        let flags = OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC;
        // The umask narrows this mode, as it does for any new file.
        let unnamed = fs::openat(folder, ".", flags, Mode::from(0o666)).map(File::from);
        let file = match unnamed.ok().filter(|file| fs::stat(path_of(file)).is_ok()) {
            Some(file) => {
                remove_if_abandoned(folder, &temporary_name(stem, 0));
                Backing::Unnamed(file)
            }
            None => Backing::Named(first_free(stem, |name| LockedFile::create(folder, name))?),
        };
        Ok(Self { folder, stem: stem.into(), file })
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        match &self.file {
            Backing::Unnamed(file) => file,
            Backing::Named(locked) => locked.file(),
        }
    }

    /// Links it as `name` in `folder`, which must be on the same file system. Returns false if that
    /// name exists.
    pub fn create(self, folder: BorrowedFd<'_>, name: &OsStr) -> Result<bool> {
        let _delay = delay_exit();
        let created = match &self.file {
            Backing::Unnamed(file) => link(file, folder, name),
            Backing::Named(locked) => locked.name().and_then(|from| {
                // Some file systems have no hard links.
                fs::linkat(self.folder, from, folder, name, AtFlags::empty()).or_else(|_| {
                    match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                        Err(Errno::NOENT) => fs::renameat(self.folder, from, folder, name),
                        found => found.and(Err(Errno::EXIST)),
                    }
                })
            }),
        };
        match created {
            Err(Errno::EXIST) => Ok(false),
            created => created.map(|()| true).map_err(os_error),
        }
    }

    /// Names it `name` in its own directory, atomically replacing any existing file.
    pub fn replace(self, name: &OsStr) -> Result<()> {
        let _delay = delay_exit();
        let folder = self.folder;
        let locked = match self.file {
            Backing::Named(locked) => locked,
            Backing::Unnamed(file) => match link(&file, folder, name) {
                // Only a rename replaces a file, and only a file with a name can be renamed.
                Err(Errno::EXIST) => first_free(&self.stem, |temporary| {
                    // Lock before linking: if another writer removed the temporary name as
                    // abandoned, the file could not be linked again.
                    let _ = try_lock(&file);
                    let held = file.try_clone()?;
                    LockedFile::new(folder, temporary, || {
                        link(&file, folder, temporary).map(|()| held)
                    })
                })?,
                linked => return linked.map_err(os_error),
            },
        };
        locked.name().and_then(|from| fs::renameat(folder, from, folder, name)).map_err(os_error)
    }
}

fn temporary_name(stem: &OsStr, number: usize) -> OsString {
    OsString::from_iter([stem, format!("{TEMP_SUFFIX}{number}").as_ref()])
}

fn first_free<'a>(
    stem: &OsStr,
    locked: impl Fn(&OsStr) -> Result<Option<LockedFile<'a>>>,
) -> Result<LockedFile<'a>> {
    let found = (0..MAX_WRITERS).find_map(|it| locked(&temporary_name(stem, it)).transpose());
    found.ok_or_else(|| error!(ResourceExhausted, "{MAX_WRITERS} others are writing this file"))?
}

/// Before Linux 6.10, `linkat` on the descriptor itself needs a capability, but on this path it
/// does not.
fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn link(unnamed: &File, folder: BorrowedFd<'_>, name: &OsStr) -> Result<(), Errno> {
    fs::linkat(CWD, path_of(unnamed), folder, name, AtFlags::SYMLINK_FOLLOW)
}

/// Makes a directory's entries durable. Errors are ignored, since not every file system can sync a
/// directory.
pub fn sync_folder(folder: BorrowedFd<'_>) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let _ = fs::openat(folder, ".", flags, Mode::empty()).and_then(fs::fsync);
}
