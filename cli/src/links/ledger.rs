//! Rank 0's record of the links: their best readings, and which are still suspected.

use std::collections::{BTreeMap, HashMap};

use tensorlane_topology::show_ranges;

use super::networks::{Network, Station};
use super::pass::Outcome;
use super::probe::Reading;
use super::row::{self, LinkRow};
use super::verdict::{Expectation, Rating, Standard};
use super::{causes, rounds};
use crate::roster::Roster;

/// A second reading this far below what is expected needs no third.
const BEYOND_DOUBT: f64 = 0.25;
/// The most that is allowed for a machine that has become busier since the first pass.
const WORST_WEATHER: f64 = 0.5;
/// The most links of a network that are measured again at a time. With more, they are not in doubt.
const MOST_SUSPECTS: usize = 20_000;

struct Entry {
    reading: Result<Reading, String>,
    attempts: usize,
    standard: Standard,
    /// Why it is slow.
    why: Option<String>,
    is_beyond_doubt: bool,
}

/// Links can be compared if these are equal: the transport, the usual rated speed of their network's
/// ports, and whether they cross between the NUMA nodes of a host.
type Kind = (String, Option<u32>, bool);

/// A network's number, and the places of the owner and the reader among its stations.
type Key = (usize, [usize; 2]);

pub struct Ledger<'a> {
    roster: &'a Roster,
    networks: &'a [Network],
    /// In GB/s, in place of what the ports' rated speeds suggest.
    floor: Option<f64>,
    entries: BTreeMap<Key, Entry>,
    /// The sound link that is being measured beside the suspects.
    control: Option<[usize; 2]>,
}

impl<'a> Ledger<'a> {
    /// Judges the first pass, which has each network's outcomes.
    pub fn new(
        roster: &'a Roster,
        networks: &'a [Network],
        floor: Option<f64>,
        outcomes: Vec<Vec<Outcome>>,
    ) -> Self {
        let mut ledger = Self { roster, networks, floor, entries: BTreeMap::new(), control: None };
        let standards = ledger.standards(&outcomes);
        for (network, (outcomes, standards)) in outcomes.into_iter().zip(standards).enumerate() {
            for (Outcome { link, reading }, standard) in outcomes.into_iter().zip(standards) {
                let expected = ledger.expectation((network, link), standard, 1.0);
                let why = reading.as_ref().ok().and_then(|it| expected.judge(it));
                let entry = Entry { reading, attempts: 1, standard, why, is_beyond_doubt: false };
                ledger.entries.insert((network, link), entry);
            }
        }
        ledger
    }

    /// For each of the outcomes, the standard of its kind.
    fn standards(&self, outcomes: &[Vec<Outcome>]) -> Vec<Vec<Standard>> {
        let usual_speeds = Vec::from_iter(self.networks.iter().map(|network| {
            let mut speeds = Vec::from_iter(network.stations.iter().map(|it| self.mbit_per_s(it)));
            speeds.sort_unstable();
            speeds.get(speeds.len() / 2).copied().flatten()
        }));
        let kind = |network: usize, outcome: &Outcome| -> Option<Kind> {
            let [owner, reader] = self.stations((network, outcome.link)).map(|it| it.rank);
            let numa = |rank: usize| self.roster.members[rank].locality.numa;
            let is_across = self.roster.hosts.len() == 1 && numa(owner) != numa(reader);
            let transport = outcome.reading.as_ref().ok()?.path.transport.clone();
            Some((transport, usual_speeds[network], is_across))
        };
        let mut kinds = HashMap::<Kind, (Vec<&Reading>, HashMap<usize, usize>)>::new();
        for (network, outcomes) in outcomes.iter().enumerate() {
            for outcome in outcomes {
                let Some(kind) = kind(network, outcome) else { continue };
                let (readings, by_host) = kinds.entry(kind).or_default();
                readings.extend(&outcome.reading);
                for station in self.stations((network, outcome.link)) {
                    *by_host.entry(self.roster.end_of(station.rank)).or_default() += 1;
                }
            }
        }
        let standards =
            HashMap::<_, _>::from_iter(kinds.into_iter().map(|(kind, (readings, by_host))| {
                (kind, Standard::of(&readings, by_host.into_values().max().unwrap_or(0)))
            }));
        let of_network = |(network, outcomes): (usize, &Vec<Outcome>)| {
            let standard =
                |it| kind(network, it).map_or_else(Standard::default, |it| standards[&it]);
            outcomes.iter().map(standard).collect()
        };
        outcomes.iter().enumerate().map(of_network).collect()
    }

    fn stations(&self, (network, link): Key) -> [&'a Station; 2] {
        link.map(|place| &self.networks[network].stations[place])
    }

    fn mbit_per_s(&self, station: &Station) -> Option<u32> {
        match &station.port {
            Some(port) => port.mbit_per_s,
            None => self.roster.members[station.rank].interface.as_ref()?.mbit_per_s,
        }
    }

    fn rating(&self, key: Key) -> Rating {
        let stations = self.stations(key);
        let is_physical = |it: &&Station| match &it.port {
            Some(port) => !port.is_software,
            None => {
                self.roster.members[it.rank].interface.as_ref().is_some_and(|it| it.is_physical)
            }
        };
        let [owner, reader] = stations.map(|it| self.mbit_per_s(it));
        let is_one_machine = stations[0].machine == stations[1].machine;
        let cpus = stations.map(|it| &self.roster.members[it.rank].locality.cpus);
        Rating {
            gb_per_s: owner.min(reader).map(|it| f64::from(it) / 8e3),
            is_physical: stations.iter().all(is_physical),
            is_offloaded: stations.iter().all(|it| it.is_offloaded()),
            is_one_machine,
            is_one_cpu: is_one_machine && cpus[0].len() == 1 && cpus[0] == cpus[1],
        }
    }

    fn expectation(&self, key: Key, standard: Standard, weather: f64) -> Expectation {
        let rating = self.rating(key);
        let floor = self.floor.unwrap_or_else(|| rating.floor());
        Expectation {
            standard,
            rating,
            floor,
            weather: if rating.is_offloaded { 1.0 } else { weather },
        }
    }

    fn of_network(&self, network: usize) -> impl Iterator<Item = (Key, &Entry)> {
        let all = self.entries.range((network, [0; 2])..(network + 1, [0; 2]));
        all.map(|(&key, entry)| (key, entry))
    }

    /// Rounds in which to measure a network's suspects again, about `rounds` of them unless one host
    /// has more suspects. They so have the network more to themselves than in the first pass. A
    /// typical sound link follows, to show whether everything has become slower.
    pub fn next_rounds(
        &mut self,
        network: usize,
        rounds: usize,
        only_regressions: bool,
        has_regressed: &dyn Fn(&LinkRow) -> bool,
    ) -> Vec<Vec<[usize; 2]>> {
        let mut suspects = Vec::new();
        let mut sound = Vec::new();
        for (key, entry) in self.of_network(network).filter(|it| !it.1.is_beyond_doubt) {
            match &entry.reading {
                Ok(_)
                    if (entry.why.is_some() && !only_regressions)
                        || has_regressed(&self.row(key, entry)) =>
                {
                    suspects.push(key.1);
                }
                Ok(reading) if entry.attempts == 1 => sound.push((reading.gb_per_s(), key.1)),
                _ => {}
            }
        }
        suspects.truncate(MOST_SUSPECTS);
        sound.sort_by(|a, b| a.0.total_cmp(&b.0));
        self.control = sound.get(sound.len() / 2).filter(|_| !suspects.is_empty()).map(|it| it.1);
        let packed = rounds::pack(&suspects, suspects.len().div_ceil(rounds.max(1)));
        let packed = packed.into_iter().map(|round| round.iter().map(|&it| suspects[it]).collect());
        packed.chain(self.control.map(|link| vec![link])).collect()
    }

    /// Takes the outcomes of those rounds. A link that is not slow in one of them is cleared.
    pub fn take(&mut self, network: usize, mut outcomes: Vec<Outcome>) {
        let control = outcomes.iter().position(|it| Some(it.link) == self.control);
        let weather = control.map(|it| outcomes.swap_remove(it)).and_then(|now| {
            let before = self.entries.get(&(network, now.link))?.reading.as_ref().ok()?;
            Some((now.reading.ok()?.gb_per_s() / before.gb_per_s()).clamp(WORST_WEATHER, 1.0))
        });
        for Outcome { link, reading } in outcomes {
            let key = (network, link);
            let Some(mut entry) = self.entries.remove(&key) else { continue };
            let expected = self.expectation(key, entry.standard, weather.unwrap_or(1.0));
            entry.attempts += 1;
            match (reading, &entry.reading) {
                (Ok(now), Ok(before)) => {
                    let why = expected.judge(&now);
                    let is_faster = now.gb_per_s() > before.gb_per_s();
                    let is_cleared = entry.why.is_some() && why.is_none();
                    let best = now.gb_per_s().max(before.gb_per_s());
                    entry.is_beyond_doubt = why.is_some() && best < BEYOND_DOUBT * expected.least();
                    if is_faster || is_cleared {
                        entry.why = entry.why.and(why);
                        entry.reading = Ok(now);
                    }
                }
                (failure, _) => entry.reading = failure,
            }
            self.entries.insert(key, entry);
        }
    }

    /// Every link, by network, reader and owner, with the causes of the slow ones.
    pub fn rows(&self) -> Vec<LinkRow> {
        let mut rows =
            Vec::from_iter(self.entries.iter().map(|(&key, entry)| self.row(key, entry)));
        for network in self.networks {
            for (station, why) in &network.broken {
                let port = station.port.as_ref().map(|it| it.name()).unwrap_or_default();
                let error =
                    format!("{port} of {} cannot be used: {why}", self.roster.label(station.rank));
                let links =
                    network.stations.iter().flat_map(|other| [[station, other], [other, station]]);
                rows.extend(links.map(|link| LinkRow {
                    slow: true,
                    error: Some(error.clone()),
                    ..self.bare_row(network, link)
                }));
            }
        }
        rows.sort_by_key(|it| (it.rail.is_none(), it.rail, it.reader, it.owner));
        causes::assign(&mut rows);
        rows
    }

    fn bare_row(&self, network: &Network, [owner, reader]: [&Station; 2]) -> LinkRow {
        let cpus = |it: &Station| show_ranges(&self.roster.members[it.rank].locality.cpus);
        let device = |it: &Station| match &it.port {
            Some(port) => Some(port.name()),
            None if self.roster.hosts.len() == 1 => None,
            None => Some(self.roster.members[it.rank].interface.as_ref()?.name.clone()),
        };
        LinkRow {
            bench: row::NAME.into(),
            reader: reader.rank,
            owner: owner.rank,
            rail: network.rail,
            transport: "none".into(),
            reader_host: self.roster.label(reader.rank),
            owner_host: self.roster.label(owner.rank),
            reader_device: device(reader),
            owner_device: device(owner),
            reader_cpus: cpus(reader),
            owner_cpus: cpus(owner),
            version: env!("CARGO_PKG_VERSION").into(),
            ..LinkRow::default()
        }
    }

    fn row(&self, key: Key, entry: &Entry) -> LinkRow {
        let bare = LinkRow {
            rated_gb_per_s: self.rating(key).gb_per_s,
            attempts: entry.attempts,
            ..self.bare_row(&self.networks[key.0], self.stations(key))
        };
        match &entry.reading {
            Err(error) => LinkRow { slow: true, error: Some(error.clone()), ..bare },
            Ok(reading) => LinkRow {
                slow: entry.why.is_some(),
                why: entry.why.clone(),
                transport: reading.path.transport.clone(),
                latency_us: reading.latency.median_us,
                latency_min_us: reading.latency.min_us,
                latency_p99_us: reading.latency.p99_us,
                bytes: reading.bytes,
                read: reading.read,
                gb_per_s: reading.gb_per_s(),
                typical_gb_per_s: entry.standard.gb_per_s,
                ..bare
            },
        }
    }
}
