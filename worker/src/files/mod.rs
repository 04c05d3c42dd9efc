//! The ops that read and write checkpoints, and those that build their file names.

mod access;
mod checkpoints;
mod closure;
mod names;
#[cfg(test)]
mod tests;

use tensorlane_graph::Node;
use tensorlane_kernels::Built;

pub use self::access::Files;

/// The kernel of `node`, if its op is one of this module's.
pub(crate) fn kernel(node: &Node, files: &Files) -> Option<Built> {
    Some(match node.op.as_str() {
        "MergeV2Checkpoints" => checkpoints::merge(node, files.clone()),
        "RestoreV2" => checkpoints::restore(node, files.clone()),
        "SaveV2" => checkpoints::save(files.clone()),
        "ShardedFilename" => names::sharded_filename(),
        "ShardedFilespec" => names::sharded_filespec(),
        "StaticRegexFullMatch" => names::full_match(node),
        "StringJoin" => names::join(node),
        _ => return None,
    })
}
