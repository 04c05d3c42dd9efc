//! What the slow links have in common.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::row::{End, LinkRow};

/// Something is blamed if at least this share of its links is slow.
const MOSTLY: f64 = 0.8;
/// Acknowledgements and read requests go the other way, so a direction that is this many times slower
/// than its opposite can hold that back too.
const STARVES_OPPOSITE: f64 = 8.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Sending,
    Receiving,
    Both,
}

/// From the narrowest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspect<'a> {
    /// From the owner to the reader.
    OneWay([End<'a>; 2]),
    Pair([End<'a>; 2]),
    Port(End<'a>, Direction),
    Host(&'a str, Direction),
    Rail(usize),
    Everything,
}

/// Clears the links that are only held back by their opposites, and gives each other slow one a cause.
pub fn assign(rows: &mut [LinkRow]) {
    excuse_opposites(rows);
    let causes = find(rows);
    causes.into_iter().for_each(|(index, cause)| rows[index].cause = Some(cause));
}

fn excuse_opposites(rows: &mut [LinkRow]) {
    let is_measured_slow = |it: &&LinkRow| it.slow && it.error.is_none();
    let speed = |it: &LinkRow| ((it.rail, it.owner, it.reader), it.gb_per_s);
    let slow: HashMap<_, _> = rows.iter().filter(is_measured_slow).map(speed).collect();
    for row in rows.iter_mut().filter(|it| it.slow) {
        let opposite = slow.get(&(row.rail, row.reader, row.owner));
        if opposite.is_some_and(|it| it * STARVES_OPPOSITE < row.gb_per_s) {
            row.slow = false;
            row.why = Some("the opposite direction, which is far slower, holds it back".into());
        }
    }
}

/// Takes in turn whatever explains the most slow links that are left, and of equals the narrowest.
fn find(rows: &[LinkRow]) -> Vec<(usize, String)> {
    let hosts = BTreeSet::from_iter(rows.iter().map(|it| &it.reader_host));
    let mut slow = BTreeMap::<Suspect<'_>, Vec<usize>>::new();
    for (index, row) in rows.iter().enumerate().filter(|it| it.1.slow) {
        suspects(row, hosts.len()).for_each(|it| slow.entry(it).or_default().push(index));
    }
    let mut totals: BTreeMap<_, _> = slow.keys().map(|&it| (it, 0)).collect();
    for suspect in rows.iter().flat_map(|row| suspects(row, hosts.len())) {
        totals.entry(suspect).and_modify(|total| *total += 1);
    }
    let is_plausible = |(suspect, links): &(&Suspect<'_>, &Vec<usize>)| {
        let is_mostly_slow = links.len() as f64 >= MOSTLY * totals[*suspect] as f64;
        // With only one partner, either end could be at fault.
        let involved =
            links.iter().flat_map(|&it| rows[it].ends()).map(|it| place(it, hosts.len()));
        let is_narrow = matches!(suspect, Suspect::OneWay(_) | Suspect::Pair(_));
        is_mostly_slow && (is_narrow || BTreeSet::from_iter(involved).len() > 2)
    };
    let plausible = slow.iter().filter(is_plausible);
    let mut queue = BTreeSet::from_iter(plausible.map(|(&it, links)| (Reverse(links.len()), it)));
    let mut causes = BTreeMap::new();
    while let Some((Reverse(counted), suspect)) = queue.pop_first() {
        let links = &slow[&suspect];
        let left = Vec::from_iter(links.iter().filter(|it| !causes.contains_key(*it)));
        if left.len() == counted {
            let cause = describe(suspect, rows, links);
            causes.extend(left.into_iter().map(|&index| (index, cause.clone())));
        } else if !left.is_empty() {
            queue.insert((Reverse(left.len()), suspect));
        }
    }
    causes.into_iter().collect()
}

/// What tells one end from another: its host or, if there is only one, its rank.
fn place(end: End<'_>, hosts: usize) -> (&str, usize) {
    (end.host, if hosts > 1 { 0 } else { end.rank })
}

fn suspects(row: &LinkRow, hosts: usize) -> impl Iterator<Item = Suspect<'_>> {
    use Direction::*;
    let [owner, reader] = row.ends();
    let sides = [(owner, Sending), (owner, Both), (reader, Receiving), (reader, Both)];
    let ports = sides.map(|(end, direction)| Suspect::Port(end, direction));
    let whole_hosts = sides.map(|(end, direction)| Suspect::Host(end.host, direction));
    [Suspect::OneWay([owner, reader]), Suspect::Pair([owner.min(reader), owner.max(reader)])]
        .into_iter()
        .chain(ports)
        .chain(whole_hosts.into_iter().filter(move |_| hosts > 1))
        .chain(row.rail.map(Suspect::Rail))
        .chain([Suspect::Everything])
}

fn describe(suspect: Suspect<'_>, rows: &[LinkRow], links: &[usize]) -> String {
    let way = |direction| match direction {
        Direction::Sending => "when it sends",
        Direction::Receiving => "when it receives",
        Direction::Both => "in both directions",
    };
    match suspect {
        Suspect::OneWay([owner, reader]) => format!("the direction from {owner} to {reader}"),
        Suspect::Pair([one, other]) => format!("the link between {one} and {other}, both ways"),
        Suspect::Port(end, direction) => match (rows[links[0]].rail, end.device) {
            (Some(rail), Some(port)) => {
                let host = End { device: None, ..end };
                format!("port {port} of {host}, on rail {rail}, {}", way(direction))
            }
            _ => format!("host {end}, {}", way(direction)),
        },
        Suspect::Host(host, direction) => {
            let ends = links.iter().flat_map(|&it| rows[it].ends());
            let rank = ends.filter(|it| it.host == host).map(|it| it.rank).min().unwrap_or(0);
            format!("host {}, on every rail, {}", End { rank, host, device: None }, way(direction))
        }
        Suspect::Rail(rail) => format!("the whole of rail {rail}"),
        Suspect::Everything => "the whole network".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The causes among `hosts` hosts on two rails, given the speed by rail, owner and reader. Under
    /// 10 is slow.
    fn causes(hosts: usize, speed: impl Fn(usize, usize, usize) -> u32) -> Vec<String> {
        let mut rows = Vec::new();
        for number in 0..2 * hosts * hosts {
            let [rail, owner, reader] = [number % 2, number / 2 % hosts, number / 2 / hosts];
            let gb_per_s = f64::from(speed(rail, owner, reader));
            rows.extend((owner != reader).then(|| LinkRow {
                rail: Some(rail),
                owner,
                reader,
                owner_host: format!("h{owner}"),
                reader_host: format!("h{reader}"),
                owner_device: Some(format!("nic{rail}")),
                reader_device: Some(format!("nic{rail}")),
                gb_per_s,
                slow: gb_per_s < 10.0,
                ..LinkRow::default()
            }));
        }
        assign(&mut rows);
        assert!(rows.iter().all(|it| it.slow == it.cause.is_some()));
        BTreeSet::from_iter(rows.into_iter().filter_map(|it| it.cause)).into_iter().collect()
    }

    fn where_slow(hosts: usize, is_slow: impl Fn(usize, usize, usize) -> bool) -> Vec<String> {
        causes(hosts, |rail, owner, reader| if is_slow(rail, owner, reader) { 1 } else { 10 })
    }

    #[test]
    fn each_kind_of_fault_is_named_once() {
        for hosts in [3, 4, 12] {
            assert!(where_slow(hosts, |_, _, _| false).is_empty());
            assert_eq!(where_slow(hosts, |_, _, _| true), ["the whole network"]);
            assert_eq!(where_slow(hosts, |rail, _, _| rail == 1), ["the whole of rail 1"]);
            assert_eq!(
                where_slow(hosts, |_, owner, reader| owner == 2 || reader == 2),
                ["host h2 (rank 2), on every rail, in both directions"]
            );
            assert_eq!(
                where_slow(hosts, |rail, _, reader| rail == 1 && reader == 2),
                ["port nic1 of h2 (rank 2), on rail 1, when it receives"]
            );
            assert_eq!(
                where_slow(hosts, |rail, owner, reader| rail == 0 && owner + reader == 1),
                ["the link between h0 (rank 0, nic0) and h1 (rank 1, nic0), both ways"]
            );
        }
    }

    #[test]
    fn two_faults_are_told_apart() {
        assert_eq!(
            where_slow(8, |rail, owner, reader| owner == 5 || (rail, owner, reader) == (1, 2, 3)),
            [
                "host h5 (rank 5), on every rail, when it sends",
                "the direction from h2 (rank 2, nic1) to h3 (rank 3, nic1)"
            ]
        );
    }

    #[test]
    fn of_two_hosts_neither_is_blamed() {
        assert_eq!(
            where_slow(2, |rail, owner, _| rail == 0 && owner == 1),
            ["the direction from h1 (rank 1, nic0) to h0 (rank 0, nic0)"]
        );
    }

    #[test]
    fn a_direction_that_only_waits_for_acknowledgements_is_not_blamed() {
        let speed = |rail, owner, reader| match (rail, owner, reader) {
            (0, 1, _) => 1,
            (0, _, 1) => 9,
            _ => 10,
        };
        assert_eq!(causes(4, speed), ["port nic0 of h1 (rank 1), on rail 0, when it sends"]);
    }
}
