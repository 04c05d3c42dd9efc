//! Measures the links between all pairs of hosts, each rail apart, and finds the slow ones. `bench
//! links`, `bench accept` and `doctor` show the results.

mod causes;
mod ledger;
mod networks;
mod pass;
mod ports;
mod probe;
mod rails;
mod rounds;
mod row;
pub mod summary;
mod verdict;

use std::time::{Duration, Instant};

use tensorlane_base::{Result, Transport, ensure};

use self::ledger::Ledger;
pub use self::networks::Network;
use self::pass::Pass;
use self::ports::Ports;
pub use self::ports::{Port, world_on};
pub use self::row::{End, LinkRow, NAME, show_speed};
use crate::exchange::Exchange;
use crate::roster::Roster;
use crate::{progress, stats};

/// How often a suspect is measured again before it counts as slow, and for each attempt how many times
/// shorter than the first pass it is meant to be.
const RETRIES: [usize; 3] = [16, 4, 1];
/// The least time for each of those, in which a few stalls of a busy host do not decide.
const RETRY_BUDGET: Duration = Duration::from_millis(100);
/// Rank 0 keeps about a kilobyte for each.
const MOST_LINKS: usize = 1 << 23;

#[derive(Clone, Copy)]
pub struct Options {
    /// For each link.
    pub budget: Duration,
    /// The largest read, if not the usual one.
    pub most_bytes: Option<usize>,
    /// How many partners each host meets on each network.
    pub most_rounds: usize,
    /// In GB/s: the least that is not slow, in place of what the ports' rated speeds suggest.
    pub floor: Option<f64>,
}

impl Options {
    pub const FULL: Self = Self {
        budget: Duration::from_millis(200),
        most_bytes: None,
        most_rounds: usize::MAX,
        floor: None,
    };
    pub const QUICK: Self =
        Self { budget: Duration::from_millis(30), most_bytes: None, most_rounds: 7, floor: None };
}

/// Finds the job's networks, which every rank gets.
pub fn networks(exchange: &Exchange<'_>, roster: &Roster) -> Result<Vec<Network>> {
    let settings = exchange.world().endpoint().settings();
    // Ranks on one host use a NIC only if they are told to.
    let is_named = matches!(settings.transport, Some(Transport::Verbs | Transport::Ofi));
    let may_use_nics = exchange.decide(|| Ok(roster.hosts.len() > 1))? || is_named;
    let ports =
        exchange.gather(if may_use_nics { Ports::survey(settings) } else { Ports::default() })?;
    exchange.decide(|| Ok(networks::find(roster, &ports)))
}

/// Every rank must call it, and rank 0 gets the rows. Links of which `has_regressed` says so are
/// measured again too.
pub fn measure(
    exchange: &Exchange<'_>,
    roster: &Roster,
    networks: &[Network],
    options: Options,
    has_regressed: &dyn Fn(&LinkRow) -> bool,
) -> Result<Vec<LinkRow>> {
    let Options { budget, most_bytes, most_rounds, floor } = options;
    let partners = |it: &Network| it.stations.len().saturating_sub(1).min(most_rounds);
    exchange.decide(|| {
        let links = networks.iter().map(|it| it.stations.len() * partners(it)).sum::<usize>();
        ensure!(
            links <= MOST_LINKS,
            InvalidArgument,
            "the job has {links} links, and the limit is {MOST_LINKS}; measure some of them with --rounds"
        );
        Ok(())
    })?;
    let mut first = Vec::new();
    for network in networks {
        let pass = Pass { exchange, network, budget, most_bytes };
        first.push(pass.run(&network.rounds(most_rounds), "measuring the links")?);
    }
    let judged = if exchange.is_root() { networks } else { &[] };
    let mut ledger = Ledger::new(roster, judged, floor, first);
    let start = Instant::now();
    for (number, network) in networks.iter().enumerate() {
        let pass = Pass { exchange, network, budget: budget.max(RETRY_BUDGET), most_bytes };
        for retry in 0.. {
            let rounds = exchange.decide(|| {
                let only_regressions = retry >= RETRIES.len();
                if only_regressions && start.elapsed() > stats::PATIENCE {
                    return Ok(Vec::new());
                }
                let length = (2 * partners(network)).div_ceil(*RETRIES.get(retry).unwrap_or(&1));
                Ok(ledger.next_rounds(number, length, only_regressions, has_regressed))
            })?;
            if rounds.is_empty() {
                break;
            }
            ledger.take(number, pass.run(&rounds, "measuring again the suspect links")?);
        }
    }
    progress::clear();
    Ok(ledger.rows())
}
