//! Making one checkpoint of several, by moving their shards and joining their indexes.

use std::path::Path;

use tensorlane_base::{Context, ErrorKind, Result, bail, ensure};

use super::commit::{Destination, Shard};
use super::index::{Index, MAX_SHARDS};
use super::store::{self, Store, index_path, shard_path};
use crate::write::delay_exit;

/// The options of [`merge`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Merge {
    /// Whether to remove the sources' folders, if that leaves them empty.
    pub remove_folders: bool,
    /// Whether to skip sources that do not exist. At least one must exist.
    pub allow_missing: bool,
}

/// Moves the checkpoints at `sources` into one at `prefix`. The sources are removed only once the
/// result is complete.
pub fn merge(store: &dyn Store, sources: &[&Path], prefix: &Path, how: Merge) -> Result<()> {
    let mut merged = Index::default();
    let mut found = Vec::new();
    for &source in sources {
        let index = match Index::read(store, source) {
            Err(error) if error.kind() == ErrorKind::NotFound && how.allow_missing => continue,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(InvalidArgument, "{error}, and allow_missing_files is false")
            }
            index => index?,
        };
        let first = merged.shards;
        merged.shards += index.shards;
        let fits = merged.shards <= MAX_SHARDS;
        ensure!(fits, InvalidArgument, "the checkpoints have more than {MAX_SHARDS} shards");
        for (key, mut entry) in index.entries {
            if entry.slices.is_empty() {
                entry.shard_id += first as i32;
            }
            merged.add(key, entry).context(|| format!("merging {}", source.display()))?;
        }
        let shards = (0..index.shards).map(|shard| shard_path(source, shard, index.shards));
        found.push((source, Vec::from_iter(shards)));
    }
    let count = sources.len();
    ensure!(!found.is_empty(), InvalidArgument, "none of the {count} checkpoints to merge exists");

    let _delay = delay_exit();
    let shards = found.iter().flat_map(|(_, shards)| shards).cloned().map(Shard::Existing);
    Destination::open(store, prefix)?.commit(&merged, shards.collect())?;

    for (source, shards) in found {
        // The destination may be one of the sources, under a different path.
        let old = index_path(source);
        if store::same_file(store, &old, &index_path(prefix)) == Ok(false) {
            store::remove(store, &old);
            shards.iter().for_each(|shard| store::remove(store, shard));
        }
    }
    if how.remove_folders {
        sources.iter().for_each(|source| store::remove_folder_of(store, source));
    }
    Ok(())
}
