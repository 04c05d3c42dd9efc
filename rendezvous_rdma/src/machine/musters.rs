//! Groups whose members know only a key and how many they are. Rank 0 introduces them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Rank, Result, ensure, error, list_ranks};

use super::board::Caller;

const MAX_GROUPS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Enrolment {
    pub key: i64,
    pub size: usize,
    /// Members are ordered by this.
    pub place: usize,
}

struct Muster {
    size: usize,
    /// With their places. Once there are `size`, they are the group for good.
    members: BTreeMap<Rank, usize>,
    waiting: BTreeSet<Caller>,
}

impl Muster {
    fn ranks(&self) -> Vec<Rank> {
        let mut ranks: Vec<_> = self.members.keys().copied().collect();
        ranks.sort_by_key(|rank| self.members[rank]);
        ranks
    }
}

type Answers = Vec<(Caller, Result<Vec<u8>>)>;

#[derive(Default)]
pub struct Musters(HashMap<i64, Muster>);

impl Musters {
    /// An error is for the caller alone.
    pub fn enrol(
        &mut self,
        caller: Caller,
        Enrolment { key, size, place }: Enrolment,
        answers: &mut Answers,
    ) -> Result<()> {
        let has_room = self.0.len() < MAX_GROUPS || self.0.contains_key(&key);
        ensure!(
            has_room,
            ResourceExhausted,
            "a job has at most {MAX_GROUPS} groups that span steps"
        );
        let new = || Muster { size, members: BTreeMap::new(), waiting: BTreeSet::new() };
        let muster = self.0.entry(key).or_insert_with(new);
        let rank = caller.0;
        let known = muster.size;
        let others = list_ranks(&muster.ranks());
        ensure!(
            known == size,
            InvalidArgument,
            "its size is {size} on rank {rank}, but {known} on {others}"
        );
        let is_welcome = muster.members.len() < size || muster.members.contains_key(&rank);
        ensure!(is_welcome, InvalidArgument, "it is full without rank {rank}: it has {others}");
        muster.members.insert(rank, place);
        muster.waiting.insert(caller);
        if muster.members.len() == size {
            let ranks = postcard::to_stdvec(&muster.ranks()).expect("ranks serialise");
            answers.extend(
                std::mem::take(&mut muster.waiting).into_iter().map(|it| (it, Ok(ranks.clone()))),
            );
        }
        Ok(())
    }

    /// If the caller is still waiting, gives what it was waiting for.
    pub fn withdraw(&mut self, caller: Caller, key: i64) -> Option<Error> {
        let muster = self.0.get_mut(&key)?;
        muster.waiting.take(&caller)?;
        let size = muster.size;
        let come = list_ranks(&muster.ranks());
        if muster.waiting.iter().all(|other| other.0 != caller.0) {
            muster.members.remove(&caller.0);
        }
        if muster.members.is_empty() {
            self.0.remove(&key);
        }
        Some(error!(DeadlineExceeded, "timed out waiting for its {size} members: only {come} came"))
    }

    /// A rank has gone, and any group that is not whole may have been waiting for it.
    pub fn disband(&mut self, why: &Error, answers: &mut Answers) {
        let open = self.0.extract_if(|_, muster| !muster.waiting.is_empty());
        answers
            .extend(open.flat_map(|(_, muster)| muster.waiting).map(|it| (it, Err(why.clone()))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_come_in_any_order_and_one_that_gave_up_is_not_counted() {
        let mut musters = Musters::default();
        let mut answers = Vec::new();
        let of = |size, place| Enrolment { key: 7, size, place };
        musters.enrol((3, 1), of(2, 0), &mut answers).unwrap();
        assert!(musters.withdraw((3, 1), 7).unwrap().to_string().contains("only rank 3 came"));
        musters.enrol((1, 1), of(2, 9), &mut answers).unwrap();
        assert!(musters.enrol((2, 1), of(3, 5), &mut answers).is_err() && answers.is_empty());
        musters.enrol((2, 2), of(2, 5), &mut answers).unwrap();
        assert_eq!(answers, [(1, 1), (2, 2)].map(|caller| (caller, Ok(vec![2, 2, 1]))));
        assert!(
            musters.enrol((3, 2), of(2, 0), &mut answers).unwrap_err().to_string().contains("full")
        );
    }
}
