//! Reading a folder of dumps, whether we wrote it or TensorFlow did.

use std::io;
use std::path::{Path, PathBuf};

use tensorlane_base::{Context, Result, ensure, error};
use tensorlane_formats::proto::{decode_event, tensor_from_proto};
use tensorlane_formats::read_bytes;
use tensorlane_tensor::{DType, Heap, Tensor};
use walkdir::WalkDir;

use crate::layout;
pub use crate::layout::Label;

/// Protobuf can neither write nor read more.
pub(crate) const MAX_FILE: usize = i32::MAX as usize;

/// The file of one sample.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dump {
    /// The node, output and time that it records.
    pub label: Label,
    /// The file's path.
    pub path: PathBuf,
}

/// The samples anywhere below `root`, oldest first. Other files are ignored.
pub fn list(root: &Path) -> Result<Vec<Dump>> {
    let list = || {
        ensure!(root.metadata()?.is_dir(), InvalidArgument, "this is not a folder");
        let mut all = Vec::new();
        for entry in WalkDir::new(root.canonicalize()?) {
            let entry = entry.map_err(io::Error::from)?;
            let label = layout::parse(entry.path()).filter(|_| entry.file_type().is_file());
            all.extend(label.map(|label| Dump { label, path: entry.into_path() }));
        }
        all.sort_unstable();
        Ok(all)
    };
    list().context(|| root.display())
}

impl Dump {
    /// Reads the tensor. Returns `None` for TensorFlow's dump of a resource handle or of an
    /// uninitialised variable.
    pub fn read(&self) -> Result<Option<Tensor>> {
        let read = || {
            let event = decode_event(read_bytes(&self.path, MAX_FILE)?)?;
            let proto = event.summary.and_then(|it| it.value.into_iter().next()?.tensor);
            let proto = proto.ok_or_else(|| error!(InvalidArgument, "it holds no tensor"))?;
            let is_empty = proto.tensor_shape.iter().flat_map(|it| &it.dim).any(|it| it.size == 0);
            let has_value =
                is_empty || !(proto.tensor_content.is_empty() && proto.string_val.is_empty());
            let is_tensor = has_value && DType::from_code(proto.dtype).is_some();
            is_tensor.then(|| tensor_from_proto(&proto, &Heap)).transpose()
        };
        read().context(|| self.path.display())
    }
}
