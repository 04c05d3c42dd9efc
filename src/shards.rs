//! Sets that several ranks publish together, each its own tensors or its shards of them.

use std::borrow::Borrow;

use tensorlane_rendezvous_rdma::{SetEntry, SetMember};

use crate::{PublishedSet, Result, Shard, Tensor, Version, World};

impl World {
    /// As [`publish_set`](Self::publish_set), where a tensor may be a [`Shard`] of a larger one. The last `keep`
    /// versions stay published, with this one. With 2 or more, a reader need not wait for publishers that are a
    /// version apart.
    ///
    /// ```
    /// # fn main() -> tensorlane::Result<()> {
    /// use tensorlane::{Part, Shard, Version, World};
    ///
    /// let world = World::join()?;
    /// let rows = world.zeros::<f32>([2, 6])?.freeze();
    /// let shard = Shard::new([2 * world.rank(), 0], [2 * world.size(), 6]);
    /// world.publish_shards("model", 1, 2, [("w", rows, Some(shard))])?;
    ///
    /// // Any rank can read any part, such as the first three columns.
    /// let model = world.open_shards(0..world.size(), "model", Version::AtLeast(1))?;
    /// let columns = model.read([("w", Part::slice(1, 0..3))])?;
    /// assert_eq!(columns[0].shape(), [2 * world.size(), 3]);
    /// # Ok(())
    /// # }
    /// ```
    pub fn publish_shards<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        name: &str,
        version: u64,
        keep: usize,
        tensors: impl IntoIterator<Item = (N, T, Option<Shard>)>,
    ) -> Result<()> {
        let tensors = Vec::from_iter(tensors);
        let entries = tensors.iter().map(|(name, tensor, shard)| SetEntry {
            shard: shard.clone(),
            ..SetEntry::new(name.as_ref(), SetMember::Host(tensor.borrow().into()))
        });
        let wait = self.wait_options.start();
        self.endpoint().publish_set(name, version, keep, &Vec::from_iter(entries), wait)
    }

    /// Takes hold of one version of the set that these ranks all publish as `name`. Reads take only the bytes
    /// that they need, from whichever rank has them.
    ///
    /// Unless `version` says which, it is the latest of the rank that is furthest behind. If another has dropped that
    /// already, this waits for it to catch up. A tensor that several publish whole is read from the first of them.
    pub fn open_shards(
        &self,
        from: impl IntoIterator<Item = usize>,
        name: &str,
        version: Version,
    ) -> Result<PublishedSet> {
        // More than that cannot be right, and may be endless.
        let from = Vec::from_iter(from.into_iter().take(self.endpoint().rank_limit()? + 1));
        let set = self.endpoint().lease_set(&from, name, version, self.wait_options.start())?;
        Ok(PublishedSet { set, wait_options: self.wait_options.clone() })
    }
}
