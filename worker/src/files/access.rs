//! Which files a graph may touch.

use std::os::fd::OwnedFd;
use std::path::{self, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use tensorlane_base::{Context, Result, bail, error};
use tensorlane_formats::checkpoint::{FileSystem, Store};

/// The command-line flag and the library option that set [`Files`], for error messages.
const OPTION: &str = "--files-under or ServerOptions::files";

/// Where a graph's ops may read and write files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// Anywhere that the process has permission.
    #[default]
    Anywhere,
    /// Only in this folder and below it. Paths resolve as usual, but one that leaves the folder at
    /// any point, by `..` or a symbolic link, is refused.
    Under(PathBuf),
    /// Nowhere: an op that tries fails.
    Nowhere,
}

#[doc(hidden)]
impl Store for Files {
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        match self {
            Self::Anywhere => FileSystem.open(path, flags),
            Self::Under(folder) => open_under(folder, path, flags),
            Self::Nowhere => bail!(
                PermissionDenied,
                "this server may touch no files; give it a folder with {OPTION}"
            ),
        }
    }
}

/// `RESOLVE_BENEATH` makes the kernel confine the lookup, so a symbolic link cannot be swapped in
/// between a check and the open.
fn open_under(folder: &Path, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    /// A concurrent rename anywhere on the host makes `openat2` return `EAGAIN` for a path with
    /// `..`.
    const TRIES: usize = 100;
    let option = || format!("{}, the folder given with {OPTION}", folder.display());
    let outside = || error!(PermissionDenied, "this path leads outside {}", option());

    let spellings = [folder.canonicalize().context(option)?, path::absolute(folder)?];
    let path = path::absolute(path)?;
    let below = spellings.iter().find_map(|it| path.strip_prefix(it).ok()).ok_or_else(outside)?;
    let below = Path::new(".").join(below);
    let root = FileSystem.open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
    let root = root.context(option)?;

    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    let mut tries = (0..TRIES).map(|_| openat2(&root, &below, flags, Mode::empty(), resolve));
    let opened = tries.find(|opened| !matches!(opened, Err(Errno::AGAIN)));
    opened.unwrap_or(Err(Errno::AGAIN)).map_err(|errno| match errno {
        Errno::XDEV => outside(),
        Errno::NOSYS => {
            error!(Unimplemented, "a folder given with {OPTION} needs Linux 5.6 or later")
        }
        _ => tensorlane_formats::os_error(errno),
    })
}
