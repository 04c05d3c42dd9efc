//! A rank's groups.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Context, Rank, Result, Wait, ensure};
use tensorlane_rendezvous_rdma::Endpoint;

use crate::group::Group;

const MAX_GROUPS: usize = 1 << 16;

/// A rank's groups, by name.
#[derive(Default)]
pub struct Groups(Mutex<HashMap<String, Arc<Group>>>);

impl Groups {
    /// Finds the group, or resolves its members. It does not wait for them to make it too.
    /// A group that has lost a member to a restart or a departure is made anew.
    pub fn get(
        &self,
        endpoint: &Endpoint,
        name: &str,
        ranks: &[Rank],
        wait: Wait<'_>,
    ) -> Result<Arc<Group>> {
        let context = || format!("group '{name:.80}'");
        let known = self.0.lock().get(name).cloned();
        let group = match known {
            Some(group) if !group.is_outdated()? => group,
            outdated => {
                let group = Arc::new(Group::new(endpoint, name, ranks, wait).context(context)?);
                let mut all = self.0.lock();
                if all
                    .get(name)
                    .zip(outdated.as_ref())
                    .is_some_and(|(now, old)| Arc::ptr_eq(now, old))
                {
                    all.remove(name);
                }
                // A program may name a group for each process that attaches.
                if all.len() == all.capacity() || all.len() == MAX_GROUPS {
                    all.retain(|_, it| it.is_outdated() != Ok(true));
                    let room = all.len();
                    all.reserve(room);
                }
                ensure!(
                    all.len() < MAX_GROUPS,
                    ResourceExhausted,
                    "a rank has at most {MAX_GROUPS} groups"
                );
                all.entry(name.into()).or_insert(group).clone()
            }
        };
        ensure!(
            group.ranks() == ranks,
            InvalidArgument,
            "{} has other members; use a new name",
            context()
        );
        Ok(group)
    }
}
