//! The sink that writes a file for each sample.
//!
//! Below its root it resolves one path component at a time, never follows a symlink, and never
//! replaces a file.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use prost::Message;
use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, statat};
use rustix::io::Errno;
use tensorlane_base::settings::{DUMP_LIMIT, show_bytes};
use tensorlane_base::{Context, ErrorKind, Result, Wait, bail, ensure};
use tensorlane_formats::checkpoint::Store;
use tensorlane_formats::proto::Event;
use tensorlane_formats::{TempFile, os_error};

use crate::dumps::MAX_FILE;
use crate::{Run, Sample, Sink, Stream, events, layout};

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A disk quota that several dump folders share.
pub struct Allowance {
    limit: usize,
    used: AtomicUsize,
}

impl Allowance {
    /// A quota of `limit` bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    /// Resets the usage to zero.
    pub fn renew(&self) {
        self.used.store(0, Relaxed);
    }

    /// Charges a file, rounded up to whole blocks so that the quota bounds the number of files too.
    fn take(&self, len: usize) -> Result<()> {
        let after = |used: usize| {
            used.checked_add(len.next_multiple_of(4096)).filter(|&it| it <= self.limit)
        };
        ensure!(
            self.used.fetch_update(Relaxed, Relaxed, after).is_ok(),
            ResourceExhausted,
            "{} more would pass the limit of {}; watch less, or raise {DUMP_LIMIT}",
            show_bytes(len),
            show_bytes(self.limit)
        );
        Ok(())
    }
}

/// A folder of dumps in TensorFlow's layout. It is created if it is missing.
pub struct Folder {
    root: PathBuf,
    store: Box<dyn Store + Send + Sync>,
    allowance: Arc<Allowance>,
    /// The timestamp in graph files' names. It is fixed, so that each graph is written only once.
    created: SystemTime,
}

struct FolderStream {
    folder: Arc<Folder>,
    root: OwnedFd,
}

impl Folder {
    /// `store` decides whether `root` may be opened.
    pub fn new(
        root: &Path,
        store: impl Store + Send + Sync + 'static,
        allowance: Arc<Allowance>,
    ) -> Self {
        Self { root: root.into(), store: Box::new(store), allowance, created: SystemTime::now() }
    }

    fn open_root(&self) -> Result<OwnedFd> {
        let root = std::path::absolute(&self.root)?;
        for known in root.ancestors() {
            match self.store.open(known, FOLDER) {
                Err(error)
                    if error.kind() == ErrorKind::NotFound && known.file_name().is_some() => {}
                found => return root.iter().skip(known.iter().count()).try_fold(found?, descend),
            }
        }
        bail!(NotFound, "none of its parents is there")
    }

    fn doing(&self) -> String {
        format!("dumping into {}", self.root.display())
    }
}

fn descend(parent: OwnedFd, name: impl rustix::path::Arg + Copy) -> Result<OwnedFd> {
    let created = mkdirat(&parent, name, Mode::from(0o777));
    created
        .or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
        .and_then(|()| openat(&parent, name, FOLDER | OFlags::NOFOLLOW, Mode::empty()))
        .map_err(os_error)
}

impl Sink for Folder {
    fn title(&self) -> String {
        format!("the folder {}", self.root.display())
    }

    fn open(self: Arc<Self>, run: &Run, _: bool, _: Wait<'_>) -> Result<Box<dyn Stream>> {
        let now = SystemTime::now();
        let title = self.doing();
        let opened = FolderStream { root: self.open_root().context(|| &title)?, folder: self };
        opened.create(layout::of_run(run.index, events::micros(now)), &events::of_run(run, now))?;
        for (device, graph) in &run.graphs {
            let (hash, event) = events::of_graph(graph, now);
            opened.create(
                layout::of_graph(device, hash, events::micros(opened.folder.created)),
                &event,
            )?;
        }
        Ok(Box::new(opened))
    }
}

impl Stream for FolderStream {
    fn write(&mut self, sample: &Sample, _: Wait<'_>) -> Result<()> {
        let path = layout::of_sample(sample);
        let event = events::of_sample(sample);
        // Another process may have used the same name, so retry with a suffix.
        for attempt in 0..100 {
            let mut path = path.clone();
            if let (Some(name), 1..) = (path.last_mut(), attempt) {
                *name += &format!("-{attempt}");
            }
            if self.create(path, &event)? {
                return Ok(());
            }
        }
        bail!(AlreadyExists, "{}: the name of its file is taken", self.folder.doing())
    }
}

impl FolderStream {
    /// Creates the file atomically. Returns false if it already exists.
    fn create(&self, mut path: Vec<String>, event: &Event) -> Result<bool> {
        let name = path.pop().unwrap_or_default();
        let len = event.encoded_len();
        let create = || {
            ensure!(
                len <= MAX_FILE,
                ResourceExhausted,
                "it has {len} bytes; a dump holds {MAX_FILE}"
            );
            let folder = path.iter().try_fold(self.root.try_clone()?, descend)?;
            if statat(&folder, &name, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                return Ok(false);
            }
            // TensorFlow's reader treats every file below a device's folder as a dump, so the
            // temporary file goes in the root.
            let temp = TempFile::new(self.root.as_fd(), "dump".as_ref(), len)?;
            self.folder.allowance.take(len)?;
            temp.file().write_all(&event.encode_to_vec())?;
            temp.create(folder.as_fd(), name.as_ref())
        };
        create().context(|| self.folder.doing())
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_formats::checkpoint::FileSystem;
    use tensorlane_tensor::Tensor;

    use super::*;
    use crate::{DebugOp, dumps};

    const DEVICE: &str = "/job:my_job/replica:0/task:1/device:CPU:0";

    fn open(root: &Path, limit: usize) -> Result<Box<dyn Stream>> {
        let run = Run { index: 0, global_step: -1, names: Default::default(), graphs: Vec::new() };
        Arc::new(Folder::new(root, FileSystem, Allowance::new(limit))).open(
            &run,
            false,
            Wait::FOREVER,
        )
    }

    fn sample(node: &str, tensor: Tensor) -> Sample {
        Sample::new((node, 1, DebugOp::Identity), DEVICE.into(), SystemTime::UNIX_EPOCH, tensor)
    }

    #[test]
    fn any_name_stays_inside_and_reads_back() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("a/b/root");
        let mut names = [
            "../../../x",
            "/etc/x",
            "a//./b",
            "..",
            "",
            "n\0\n%41é",
            "_tfdbg_graph",
            "_tfdbg_device_/x",
            "a_0/b_c",
            "twice",
            "twice",
        ];
        let mut stream = open(&root, 1 << 20).unwrap();
        for name in names {
            stream.write(&sample(name, Tensor::scalar(name.len() as i32)), Wait::FOREVER).unwrap();
        }
        let files = walkdir::WalkDir::new(outer.path()).into_iter().map(Result::unwrap);
        assert!(files.filter(|it| it.file_type().is_file()).all(|it| it.path().starts_with(&root)));
        let dumps = dumps::list(&root).unwrap();
        names.sort_unstable();
        assert_eq!(Vec::from_iter(dumps.iter().map(|it| &it.label.node)), names);
        for dump in dumps {
            assert_eq!((&*dump.label.device, dump.label.slot), (DEVICE, 1));
            assert_eq!(dump.read().unwrap(), Some(Tensor::scalar(dump.label.node.len() as i32)));
        }
    }

    #[test]
    fn a_link_in_the_folder_is_not_followed() {
        let root = tempfile::tempdir().unwrap();
        let elsewhere = tempfile::tempdir().unwrap();
        let mut stream = open(root.path(), 1 << 20).unwrap();
        stream.write(&sample("first", Tensor::scalar(1)), Wait::FOREVER).unwrap();
        let scope = dumps::list(root.path()).unwrap()[0].path.with_file_name("scope");
        std::os::unix::fs::symlink(elsewhere.path(), scope).unwrap();
        assert!(stream.write(&sample("scope/x", Tensor::scalar(1)), Wait::FOREVER).is_err());
        assert_eq!(std::fs::read_dir(elsewhere.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_sample_past_the_limit_leaves_no_file() {
        let root = tempfile::tempdir().unwrap();
        let mut stream = open(root.path(), 64 << 10).unwrap();
        let large = vec![0u8; 40 << 10];
        let large = sample("x", Tensor::from_slice([large.len()], &large).unwrap());
        stream.write(&large, Wait::FOREVER).unwrap();
        let error = stream.write(&large, Wait::FOREVER).unwrap_err();
        assert!(
            error.kind() == ErrorKind::ResourceExhausted && error.to_string().contains(DUMP_LIMIT)
        );
        assert_eq!(dumps::list(root.path()).unwrap().len(), 1);
    }
}
