//! Group rendezvous: rank 0 introduces members that know only their group's key and size.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tensorlane_base::{Error, Rank, Result, ensure, error, list_ranks};

use super::rpc::{Caller, Enrolment, Replies};

const MAX_GROUPS: usize = 1 << 16;

struct Group {
    size: usize,
    /// Each member's place, by rank. Once there are `size` of them, they never change.
    members: BTreeMap<Rank, usize>,
    waiting: BTreeSet<Caller>,
}

impl Group {
    fn ranks(&self) -> Vec<Rank> {
        let mut ranks: Vec<_> = self.members.keys().copied().collect();
        ranks.sort_by_key(|rank| self.members[rank]);
        ranks
    }
}

#[derive(Default)]
pub struct Groups(HashMap<i64, Group>);

impl Groups {
    /// An error concerns only this caller, and leaves the group as it was.
    pub fn enrol(
        &mut self,
        caller: Caller,
        Enrolment { key, size, place }: Enrolment,
        replies: &mut Replies,
    ) -> Result<()> {
        let has_room = self.0.len() < MAX_GROUPS || self.0.contains_key(&key);
        ensure!(
            has_room,
            ResourceExhausted,
            "a job has at most {MAX_GROUPS} groups that span steps"
        );
        let new = || Group { size, members: BTreeMap::new(), waiting: BTreeSet::new() };
        let group = self.0.entry(key).or_insert_with(new);
        let rank = caller.0;
        let known = group.size;
        let others = list_ranks(&group.ranks());
        ensure!(
            known == size,
            InvalidArgument,
            "its size is {size} on rank {rank}, but {known} on {others}"
        );
        let is_welcome = group.members.len() < size || group.members.contains_key(&rank);
        ensure!(is_welcome, InvalidArgument, "it is full without rank {rank}: it has {others}");
        group.members.insert(rank, place);
        group.waiting.insert(caller);
        if group.members.len() == size {
            let ranks = postcard::to_stdvec(&group.ranks()).expect("ranks serialise");
            replies.extend(
                std::mem::take(&mut group.waiting).into_iter().map(|it| (it, Ok(ranks.clone()))),
            );
        }
        Ok(())
    }

    /// Takes a call back. If it was still waiting, gives an error that says who had come.
    pub fn withdraw(&mut self, caller: Caller, key: i64) -> Option<Error> {
        let group = self.0.get_mut(&key)?;
        group.waiting.take(&caller)?;
        let size = group.size;
        let come = list_ranks(&group.ranks());
        if group.waiting.iter().all(|other| other.0 != caller.0) {
            group.members.remove(&caller.0);
        }
        if group.members.is_empty() {
            self.0.remove(&key);
        }
        Some(error!(DeadlineExceeded, "timed out waiting for its {size} members: only {come} came"))
    }

    /// Fails every incomplete group, since any of them may have needed the rank that has gone.
    pub fn disband(&mut self, why: &Error, replies: &mut Replies) {
        let open = self.0.extract_if(|_, group| !group.waiting.is_empty());
        replies.extend(open.flat_map(|(_, group)| group.waiting).map(|it| (it, Err(why.clone()))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_come_in_any_order_and_one_that_gave_up_is_not_counted() {
        let mut groups = Groups::default();
        let mut replies = Vec::new();
        let of = |size, place| Enrolment { key: 7, size, place };
        groups.enrol((3, 1), of(2, 0), &mut replies).unwrap();
        assert!(groups.withdraw((3, 1), 7).unwrap().to_string().contains("only rank 3 came"));
        groups.enrol((1, 1), of(2, 9), &mut replies).unwrap();
        assert!(groups.enrol((2, 1), of(3, 5), &mut replies).is_err() && replies.is_empty());
        groups.enrol((2, 2), of(2, 5), &mut replies).unwrap();
        assert_eq!(replies, [(1, 1), (2, 2)].map(|caller| (caller, Ok(vec![2, 2, 1]))));
        assert!(
            groups.enrol((3, 2), of(2, 0), &mut replies).unwrap_err().to_string().contains("full")
        );
    }
}
