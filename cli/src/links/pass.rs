//! Measures some links of one network, round by round.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tensorlane::World;
use tensorlane_base::{Error, Rank, Result};

use super::networks::{Network, Station};
use super::ports::world_on;
use super::probe::{Probe, Reading};
use crate::exchange::Exchange;
use crate::progress;

/// The largest reads, by default. A NIC needs longer ones to hide a round trip.
const HARDWARE_BYTES: usize = 4 << 20;
const SOFTWARE_BYTES: usize = 1 << 20;
/// Readings go to rank 0 after this many rounds, so that they fit in the store.
const ROUNDS_IN_REPORT: usize = 64;
/// Links that take turns get at least this long each, unless the budget is less.
const SHORTEST_TURN: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// The owner and the reader, by their places among the network's stations.
    pub link: [usize; 2],
    pub reading: Result<Reading, String>,
}

pub struct Pass<'a> {
    pub exchange: &'a Exchange<'a>,
    pub network: &'a Network,
    /// For each link.
    pub budget: Duration,
    pub most_bytes: Option<usize>,
}

impl Pass<'_> {
    /// Every rank must call it, and rank 0 gets the outcomes. `what` is shown as progress.
    pub fn run(&self, rounds: &[Vec<[usize; 2]>], what: &str) -> Result<Vec<Outcome>> {
        if rounds.is_empty() {
            return Ok(Vec::new());
        }
        if self.exchange.is_root() {
            let rail = self.network.rail.map_or(String::new(), |it| format!(" of rail {it}"));
            progress::show(format!("{what}{rail}"));
        }
        let job = self.exchange.world();
        let stations = &self.network.stations;
        let place = stations.iter().position(|it| it.rank == job.rank());
        if !self.network.needs_own_world {
            return self.run_in(job, place, rounds);
        }
        let world = world_on(job, place.and_then(|it| stations[it].port.as_ref()))?;
        let outcomes = self.run_in(&world, place, rounds)?;
        // Nothing was sent, so only a link that is already reported could make this fail.
        let _ = world.close();
        Ok(outcomes)
    }

    fn run_in(
        &self,
        world: &World,
        place: Option<usize>,
        rounds: &[Vec<[usize; 2]>],
    ) -> Result<Vec<Outcome>> {
        // Outlast the transport's own timeout, since its error gives the cause.
        let patience = 3 * world.endpoint().settings().transport_timeout();
        let usual = if self.network.stations.iter().all(Station::is_offloaded) {
            HARDWARE_BYTES
        } else {
            SOFTWARE_BYTES
        };
        let new_probe =
            |_| Probe::new(world.with_timeout(patience), self.most_bytes.unwrap_or(usual));
        let mut probe = place.map(new_probe).transpose()?;
        let own_link =
            |round: &Vec<[usize; 2]>| round.iter().copied().find(|it| Some(it[1]) == place);
        let owner_of = |link: [usize; 2]| self.network.stations[link[0]].rank;
        let owners = Vec::from_iter(rounds.iter().filter_map(own_link).map(owner_of));
        let unreachable = connect(world, &owners, patience);

        let mut all = Vec::new();
        let mut done = 0;
        for some in rounds.chunks(ROUNDS_IN_REPORT) {
            let mut outcomes = Vec::new();
            for round in some {
                progress::advance(f64::from(done) / rounds.len() as f64);
                done += 1;
                self.exchange.world().barrier()?;
                let Some((link, probe)) = own_link(round).zip(probe.as_mut()) else { continue };
                let reading = match unreachable.get(&owner_of(link)) {
                    Some(error) => Err(error.clone()),
                    None => {
                        probe.measure(owner_of(link), self.await_turn(round, link), self.budget)
                    }
                };
                let reading = reading.map_err(|error| error.to_string());
                outcomes.push(Outcome { link, reading });
            }
            all.extend(self.exchange.gather(outcomes)?.into_iter().flatten());
        }
        Ok(all)
    }

    /// Hosts that are containers on one machine share its processors and NICs, so their links divide
    /// the round among them. Sleeps until this link's turn, and gives its length. A link that needs
    /// longer is slow, and so takes little from the next.
    fn await_turn(&self, round: &[[usize; 2]], link: [usize; 2]) -> Duration {
        let machines = |link: [usize; 2]| link.map(|it| self.network.stations[it].machine);
        let ours = machines(link);
        let sharers = Vec::from_iter(
            round.iter().filter(|&&it| machines(it).iter().any(|it| ours.contains(it))),
        );
        let turn = (self.budget / sharers.len() as u32).max(SHORTEST_TURN.min(self.budget));
        std::thread::sleep(turn * sharers.iter().position(|&&it| it == link).unwrap_or(0) as u32);
        turn
    }
}

/// Connects to all the peers at once, so that a dead port costs one timeout and not one each round.
fn connect(world: &World, peers: &[Rank], patience: Duration) -> HashMap<Rank, Error> {
    let start = Instant::now();
    let route = |peer, timeout| world.with_timeout(timeout).route(peer);
    peers.iter().for_each(|&peer| drop(route(peer, Duration::ZERO)));
    let failure =
        |&peer| Some((peer, route(peer, patience.saturating_sub(start.elapsed())).err()?));
    peers.iter().filter_map(failure).collect()
}
