//! One benchmark over some sizes, and the ranks that run it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tensorlane_base::{Rank, Result, ensure};

use super::kinds::{Bench, Mode, Number, Op};
use crate::job::Device;
use crate::roster::Roster;

#[derive(Clone)]
pub struct Plan {
    pub bench: Bench,
    pub sizes: Vec<usize>,
    pub who: Who,
    pub limits: Limits,
    pub mode: Mode,
    pub device: Device,
    pub touch: bool,
    pub huge_pages: bool,
    pub bidirectional: bool,
    pub overlap: bool,
    pub in_place: bool,
    /// How many tensors are under way at once, if that was asked for.
    pub window: Option<usize>,
    /// How many operations make a sample, if that was asked for.
    pub mean_of: Option<usize>,
    pub dtype: Number,
    pub op: Op,
    /// With none, each rank is the root in turn.
    pub root: Option<Rank>,
}

/// When a size has been measured enough.
#[derive(Clone, Copy)]
pub struct Limits {
    pub samples: Option<usize>,
    pub warmup: Option<usize>,
    pub budget: Option<Duration>,
}

#[derive(Clone)]
pub enum Who {
    Pairs(Vec<[Rank; 2]>),
    /// Up to this many pairs, across hosts as far as the job allows.
    Across(usize),
    Everyone,
    Ranks(Vec<Rank>),
}

#[derive(Serialize, Deserialize)]
pub struct Team {
    pub members: Vec<Rank>,
    /// Who sends to whom, or in `get` who reads from whom. A collective has none.
    pub flows: Vec<[Rank; 2]>,
}

impl Plan {
    pub fn new(bench: Bench, sizes: Vec<usize>, limits: Limits) -> Self {
        Self {
            bench,
            sizes,
            who: match bench {
                Bench::Rate => Who::Across(usize::MAX),
                _ if bench.has_pair() => Who::Across(1),
                _ => Who::Everyone,
            },
            limits,
            mode: Mode::Copy,
            device: Device::Cpu,
            touch: false,
            huge_pages: false,
            bidirectional: false,
            overlap: false,
            in_place: false,
            window: None,
            mean_of: None,
            dtype: bench.default_dtype(),
            op: bench.default_op(),
            root: None,
        }
    }

    /// Only rank 0 can tell.
    pub fn team(&self, roster: &Roster) -> Team {
        let everyone = Vec::from_iter(0..roster.members.len());
        let pairs = match &self.who {
            Who::Pairs(pairs) => pairs.clone(),
            Who::Across(most) => pairs_across(&roster.hosts, *most),
            Who::Everyone => return self.team_of(everyone),
            Who::Ranks(ranks) => return self.team_of(ranks.clone()),
        };
        // Every rank helps to form the worlds in which a pair connects.
        let members = if self.bench == Bench::Connect { everyone } else { pairs.concat() };
        Team { members, flows: pairs }
    }

    /// Refuses at once what the job's hosts cannot do. Only rank 0 can tell.
    pub fn check(&self, team: &Team, roster: &Roster) -> Result<()> {
        if let Who::Across(wanted @ ..usize::MAX) = self.who {
            let found = team.flows.len();
            ensure!(
                found == wanted,
                InvalidArgument,
                "--pairs: the job's hosts allow only {found} across them"
            );
        }
        let tensors = |rank| match self.bench {
            Bench::Get if !team.targets(rank, self.bidirectional).is_empty() => {
                self.window.unwrap_or(1)
            }
            Bench::Incast => team.sources(rank, false).len().max(1),
            Bench::Latency | Bench::Sendrecv | Bench::Alltoall if self.mode != Mode::View => 2,
            _ => 1,
        };
        let largest = self.sizes.iter().copied().max().unwrap_or(0);
        roster.check_memory(
            team.members.iter().map(|&rank| (rank, largest.saturating_mul(tensors(rank)))),
        )
    }

    fn team_of(&self, members: Vec<Rank>) -> Team {
        let root = self.root.unwrap_or(members[0]);
        let next = members.iter().cycle().skip(1);
        let flows = match self.bench {
            Bench::Incast => {
                members.iter().filter(|&&it| it != root).map(|&it| [it, root]).collect()
            }
            Bench::Sendrecv => members.iter().zip(next).map(|(&from, &to)| [from, to]).collect(),
            _ => Vec::new(),
        };
        Team { members, flows }
    }
}

/// Pairs each rank of the first half of the hosts with one of the second half, as `osu_mbw_mr` does
/// under block placement. A single pair is the first rank of each of the first two hosts.
fn pairs_across(hosts: &[Vec<Rank>], most: usize) -> Vec<[Rank; 2]> {
    let ranks = hosts.concat();
    if most == 1 {
        return vec![[ranks[0], hosts.get(1).map_or(ranks[1], |it| it[0])]];
    }
    // A host with over half of the ranks has partners for only some of them.
    let largest = hosts.iter().map(Vec::len).max().filter(|_| hosts.len() > 1).unwrap_or(0);
    let distance = ranks.len().div_ceil(2).max(largest);
    ranks.iter().zip(&ranks[distance..]).map(|(&one, &other)| [one, other]).take(most).collect()
}

impl Team {
    /// Those that `rank` sends to.
    pub fn targets(&self, rank: Rank, is_both_ways: bool) -> Vec<Rank> {
        self.partners(rank, 0, is_both_ways)
    }

    /// Those that send to `rank`.
    pub fn sources(&self, rank: Rank, is_both_ways: bool) -> Vec<Rank> {
        self.partners(rank, 1, is_both_ways)
    }

    fn partners(&self, rank: Rank, side: usize, is_both_ways: bool) -> Vec<Rank> {
        let has_it =
            |flow: &&[Rank; 2]| flow[side] == rank || (is_both_ways && flow.contains(&rank));
        self.flows.iter().filter(has_it).map(|flow| flow[0] + flow[1] - rank).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_cross_hosts_under_any_placement() {
        let all = usize::MAX;
        assert_eq!(pairs_across(&[vec![0, 1], vec![2, 3]], all), [[0, 2], [1, 3]]);
        assert_eq!(pairs_across(&[vec![0, 2], vec![1, 3]], all), [[0, 1], [2, 3]]);
        assert_eq!(pairs_across(&[vec![0, 1, 2], vec![3]], all), [[0, 3]]);
        assert_eq!(pairs_across(&[vec![0], vec![1, 2, 3]], all), [[0, 3]]);
        assert_eq!(pairs_across(&[vec![0, 1], vec![2, 3], vec![4, 5]], 2), [[0, 3], [1, 4]]);
        assert_eq!(pairs_across(&[vec![0, 1], vec![2, 3], vec![4, 5]], 1), [[0, 2]]);
        assert_eq!(pairs_across(&[vec![0, 1, 2]], 1), [[0, 1]]);
        assert_eq!(pairs_across(&[vec![0, 1, 2, 3]], all), [[0, 2], [1, 3]]);
    }
}
