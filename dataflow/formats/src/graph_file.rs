//! Reading a GraphDef file, and recognising the files that are mistaken for one.

use std::path::Path;

use tensorlane_base::{Context, Result, bail, ensure, error};

use crate::parse_graph;
use crate::proto::{self, GraphDef};
use crate::read::Source;

/// The largest graph file. Protobuf cannot write a larger message.
pub const MAX_GRAPH_BYTES: usize = 2 << 30;

const SAVED_MODEL: &str = "this is a SavedModel, not a GraphDef";

/// The magic bytes of other formats, and the error for each.
const OTHER_FILES: [(&[u8], &str); 6] = [
    (b"\x08\x01\x12", SAVED_MODEL),
    (b"saved_model_schema_version", SAVED_MODEL),
    (b"version https://git-lfs", "this is a Git LFS pointer; fetch the graph with `git lfs pull`"),
    (b"PK\x03\x04", "this is a zip archive, not a GraphDef"),
    (b"\x1f\x8b", "this file is compressed; unpack it with gunzip"),
    (b"\x93NUMPY", "this is a NumPy array, not a GraphDef"),
];

/// Reads a frozen GraphDef, binary or text, whatever the file is called.
pub fn read_graph(path: &Path) -> Result<GraphDef> {
    read(path).context(|| path.display())
}

fn read(path: &Path) -> Result<GraphDef> {
    ensure!(!path.join("saved_model.pb").exists(), InvalidArgument, "{SAVED_MODEL}");
    let bytes = Source::open(path)?.rest(MAX_GRAPH_BYTES)?;
    ensure!(!bytes.is_empty(), InvalidArgument, "the file is empty");
    if let Some((_, advice)) = OTHER_FILES.iter().find(|(start, _)| bytes.starts_with(start)) {
        bail!(InvalidArgument, "{advice}");
    }
    // A binary GraphDef contains control characters, such as the tag of a node's op, and the text
    // format escapes them.
    let graph = if bytes.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        proto::decode_shared(bytes.into())?
    } else {
        let text = str::from_utf8(&bytes)
            .map_err(|why| error!(InvalidArgument, "not a binary or UTF-8 GraphDef: {why}"))?;
        parse_graph(text)?
    };
    // Protobuf skips fields that it does not know, so many other messages decode as a GraphDef.
    let bodies = graph.library.iter().flat_map(|it| &it.function).flat_map(|it| &it.node_def);
    let has_ops = graph.node.iter().chain(bodies).any(|node| !node.op.is_empty());
    ensure!(has_ops, InvalidArgument, "not a GraphDef, or one with no nodes");
    Ok(graph)
}
