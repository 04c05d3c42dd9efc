//! A private file on a shared file system, for a launcher that offers no exchange of its own.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use tensorlane_base::settings::SHARED_DIR;
use tensorlane_base::{Context, Result, ensure};

use super::deadline::Deadline;
use super::invitation::MAX_LEN;

/// Removes the file when it drops.
pub struct Publication(PathBuf);

impl Drop for Publication {
    fn drop(&mut self) {
        // A file that is left behind is harmless, since its secret is useless after the job.
        let _ = fs::remove_file(&self.0);
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Writes the file atomically, readable only by its owner.
pub fn post(path: &Path, text: &str) -> Result<Publication> {
    let write = || -> io::Result<_> {
        fs::create_dir_all(folder(path))?;
        // The default prefix is a dot, which would hide the file that a killed rank leaves.
        let mut file = NamedTempFile::with_prefix_in("draft-", folder(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path)?)
    };
    write().context(|| format!("cannot write {} ({SHARED_DIR})", path.display()))?;
    Ok(Publication(path.into()))
}

/// Waits for the file, which must be this user's own.
pub fn read(path: &Path, deadline: Deadline<'_>) -> Result<String> {
    let shown = path.display();
    let hint = format!(
        ": it did not write {shown}; if the hosts do not share that folder, set {SHARED_DIR}"
    );
    // Opening the folder makes NFS drop its cached negative lookup of the file.
    let file =
        deadline.await_root(&hint, || match File::open(folder(path)).and(File::open(path)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).context(|| format!("cannot read {shown}")),
        })?;
    let about = file.metadata()?;
    let is_private =
        about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o077 == 0;
    ensure!(is_private, PermissionDenied, "{shown} is not private to this user; set {SHARED_DIR}");
    io::read_to_string(file.take(MAX_LEN)).context(|| format!("cannot read {shown}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    use tensorlane_base::{Settings, Wait};

    use super::*;

    #[test]
    fn the_file_is_private_or_refused_and_goes_with_its_notice() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("new/step");
        let now = Deadline::new(&Settings::default(), Wait::within(Duration::ZERO));
        let publication = post(&path, "hush").unwrap();
        assert_eq!(read(&path, now).unwrap(), "hush");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(read(&path, now).unwrap_err().to_string().contains("not private"));
        drop(publication);
        assert_eq!(read(&path, now).unwrap_err().rank(), Some(0));
        assert_eq!(fs::read_dir(folder(&path)).unwrap().count(), 0);
    }
}
