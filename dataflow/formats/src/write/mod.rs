//! Writing files so that an interruption, even by SIGKILL, leaves no half-written or hidden one.
//!
//! A [`TempFile`] has no name until it is complete. Where a temporary name cannot be avoided, it is
//! a visible, locked file beside the destination, which the next writer removes if it was
//! abandoned.

mod errors;
mod exit;
mod locked_file;
mod temp_file;

use std::fs;
use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use tensorlane_base::{Result, ensure, error};

pub use self::errors::os_error;
pub(crate) use self::exit::delay_exit;
pub use self::exit::{abandon_writes, track_writes};
pub(crate) use self::locked_file::{LockedFile, remove_if_abandoned};
pub use self::temp_file::TempFile;
pub(crate) use self::temp_file::{TEMP_SUFFIX, sync_folder};

/// Atomically replaces the content of `path` with `parts`. A failure leaves the directory
/// unchanged.
pub fn replace<'a>(path: &Path, parts: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
    // Renaming onto a link would replace the link, not the file that it names.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let earlier = fs::metadata(&path).ok();
    let ordinary = earlier.as_ref().is_none_or(fs::Metadata::is_file);
    ensure!(ordinary, InvalidArgument, "this is a folder, a pipe or a device; name a plain file");
    let folder = path.parent().unwrap_or(&path);
    if !folder.is_dir() {
        return Err(error!(NotFound, "there is no folder {}; create it", folder.display()));
    }
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(folder, flags, Mode::empty()).map_err(os_error)?;
    let name = path.file_name().unwrap_or_default();

    let parts = Vec::from_iter(parts);
    let temp = TempFile::new(folder.as_fd(), name, parts.iter().map(|part| part.len()).sum())?;
    if let Some(earlier) = earlier {
        temp.file().set_permissions(earlier.permissions())?;
    }
    let mut writer = BufWriter::new(temp.file());
    parts.into_iter().try_for_each(|part| writer.write_all(part))?;
    writer.into_inner().map_err(|failed| failed.into_error())?.sync_all()?;
    temp.replace(name)?;
    sync_folder(folder.as_fd());
    Ok(())
}
