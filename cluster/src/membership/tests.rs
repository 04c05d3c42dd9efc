use super::*;

/// Ranks joined by perfect wires, in virtual time.
struct Job {
    ranks: Vec<Membership>,
    /// From (rank, link) to the other end's.
    wires: BTreeMap<(Rank, LinkId), (Rank, LinkId)>,
    joined: Vec<Option<Result<Roster>>>,
    events: Vec<Vec<Event>>,
    stopped: Option<Rank>,
}

fn address(process: usize) -> SocketAddr {
    ([127, 0, 0, 1], process as u16).into()
}

impl Job {
    /// Starts one process for each (rank, size).
    fn start(claims: &[(Rank, usize)]) -> Self {
        let process = |(index, &(rank, size)): (usize, &(Rank, usize))| {
            let me =
                Member { address: address(index), ipv6: None, incarnation: 100 + index as u64 };
            let host_info = HostInfo { host: (index % 2).to_string(), ..HostInfo::default() };
            Membership::new(rank, size, me, host_info, address(0), &Settings::default())
        };
        let mut job = Self {
            ranks: claims.iter().enumerate().map(process).collect(),
            wires: BTreeMap::new(),
            joined: vec![None; claims.len()],
            events: claims.iter().map(|_| Vec::new()).collect(),
            stopped: None,
        };
        for index in 1..claims.len() {
            job.wire(index, 0, 0);
            job.ranks[index].handle_root_found();
        }
        job.settle();
        job
    }

    fn wire(&mut self, from: Rank, link: LinkId, to: Rank) {
        let accepted = (to, 1000 + from);
        self.wires.extend([((from, link), accepted), (accepted, (from, link))]);
    }

    fn settle(&mut self) {
        while let Some((from, output)) =
            self.ranks.iter_mut().enumerate().find_map(|(at, it)| Some((at, it.poll_output()?)))
        {
            let far =
                |link| self.wires.get(&(from, link)).filter(|end| Some(end.0) != self.stopped);
            match output {
                Output::Dial(link, address) => self.wire(from, link, address.port().into()),
                Output::Send(link, frame) => {
                    far(link).into_iter().for_each(|&(to, link)| {
                        self.ranks[to].handle_frame(link, frame.clone());
                    });
                }
                Output::Close(link) => self.wires.retain(|_, end| *end != (from, link)),
                Output::Joined(result) => self.joined[from] = Some(result),
                Output::Event(event) => self.events[from].push(event),
            }
        }
    }

    fn pass(&mut self, seconds: usize) {
        for _ in 0..seconds {
            for rank in (0..self.ranks.len()).filter(|&rank| Some(rank) != self.stopped) {
                self.ranks[rank].handle_tick();
            }
            self.settle();
        }
    }

    fn join_errors(&self) -> Vec<String> {
        self.joined.iter().map(|it| it.clone().unwrap().unwrap_err().to_string()).collect()
    }
}

#[test]
fn ranks_that_dial_each_other_at_once_keep_their_order() {
    let mut job = Job::start(&[(0, 3), (1, 3), (2, 3)]);
    let members: Vec<_> = job.ranks.iter().map(|rank| rank.me).collect();
    assert!(job.joined.iter().all(|it| *it.clone().unwrap().unwrap().members == members));
    for (from, to) in [(1, 2), (2, 1)] {
        job.ranks[from].watch(to);
        job.ranks[from].send(to, Frame::Message(vec![1]));
    }
    job.settle();
    job.ranks[1].send(2, Frame::Message(vec![2]));
    job.pass(1000);
    assert_eq!(job.events[2], [Event::Message(1, vec![1]), Event::Message(1, vec![2])]);
    assert_eq!(job.events[1], [Event::Message(2, vec![1])]);
}

#[test]
fn a_rank_learns_of_its_own_hosts_ranks_and_no_others() {
    let job = Job::start(&[(0, 3), (1, 3), (2, 3)]);
    let neighbours =
        |it: Option<Result<Roster>>| it.unwrap().unwrap().neighbours[&Default::default()].clone();
    assert!(job.joined.into_iter().map(neighbours).eq([vec![0, 2], vec![1], vec![0, 2]]));
}

#[test]
fn silence_is_noticed_within_the_timeout_by_those_who_watch() {
    let mut job = Job::start(&[(0, 4), (1, 4), (2, 4), (3, 4)]);
    job.stopped = Some(3);
    job.ranks[1].watch(3);
    job.pass(27);
    assert!(job.events.iter().all(Vec::is_empty));
    job.pass(3);
    for watcher in [0, 1] {
        let [Event::Down(3, error)] = &job.events[watcher][..] else { panic!() };
        assert!(error.to_string().starts_with("rank 3 was silent for 30s"), "{error}");
    }
    assert!(job.events[2].is_empty());
}

#[test]
fn everyone_learns_who_is_missing() {
    let mut job = Job::start(&[(0, 4), (2, 4)]);
    job.pass(120);
    assert!(job.join_errors().iter().all(|it| it.starts_with("rank 1, rank 3 did not join")));
}

#[test]
fn ranks_that_disagree_all_fail() {
    let twice = Job::start(&[(0, 3), (1, 3), (1, 3)]).join_errors();
    assert!(twice.iter().all(|it| it.ends_with("two processes claim to be rank 1")), "{twice:?}");
    let sizes = Job::start(&[(0, 2), (1, 3)]).join_errors();
    assert!(sizes.iter().all(|it| it.ends_with("is 2 on rank 0 and 3 on rank 1")), "{sizes:?}");
}

#[test]
fn one_that_comes_after_the_job_has_formed_is_told_why_and_does_no_harm() {
    for (claim, words) in [((1, 2), "two processes claim"), ((2, 3), "with 2 ranks, but")] {
        let job = Job::start(&[(0, 2), (1, 2), claim]);
        let error = job.joined[2].clone().unwrap().unwrap_err().to_string();
        assert!(error.contains(words) && job.events.iter().all(Vec::is_empty), "{error}");
    }
}

#[test]
fn a_caller_from_another_incarnation_is_turned_away() {
    let mut job = Job::start(&[(0, 3), (1, 3), (2, 3)]);
    job.ranks[2].me.incarnation += 1;
    job.ranks[1].watch(2);
    job.settle();
    let [Event::Down(2, error)] = &job.events[1][..] else { panic!() };
    assert!(error.to_string().contains("another incarnation") && job.events[2].is_empty());
}

#[test]
fn a_rank_that_is_out_of_descriptors_blames_itself_and_tells_its_peer_why() {
    let mut job = Job::start(&[(0, 4), (1, 4), (2, 4), (3, 4)]);
    let shortage = error!(ResourceExhausted, "the limit is 9");
    job.ranks[1].watch(2);
    job.ranks[1].outputs.clear();
    job.ranks[1].handle_closed(2, shortage.clone());
    job.ranks[2].watch(1);
    job.ranks[3].watch(1);
    job.ranks[3].outputs.clear();
    job.wire(3, 1, 1);
    let hello = Frame::Hello { rank: 3, your_incarnation: job.ranks[1].me.incarnation };
    job.ranks[1].handle_shortage(1003, &hello, shortage);
    job.settle();
    for (rank, count) in [(1, 2), (2, 1), (3, 1)] {
        assert_eq!(job.events[rank].len(), count);
        for event in &job.events[rank] {
            let Event::Down(_, error) = event else { panic!() };
            assert!(
                error.rank() == Some(1) && error.to_string().ends_with("limit is 9"),
                "{error}"
            );
            assert_eq!(error.kind() == ErrorKind::ResourceExhausted, rank == 1);
        }
    }
}

#[test]
fn a_rank_whose_root_is_stopped_keeps_to_the_join_timeout() {
    let mut job = Job::start(&[(0, 3), (1, 3)]);
    job.stopped = Some(0);
    job.ranks[1].handle_delay(Duration::from_secs(115));
    job.pass(7);
    let error = job.joined[1].clone().unwrap().unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::DeadlineExceeded, Some(0)));
}

/// F13. Other hosts cannot reach a rank at a loopback address.
#[test]
fn no_rank_is_listed_at_loopback_beside_one_on_another_host() {
    let listed = |ips: [&str; 3], root: &str| {
        let member = |ip: &str| Member {
            address: (ip.parse::<IpAddr>().unwrap(), 1).into(),
            ipv6: None,
            incarnation: 1,
        };
        let all = (0..).zip(ips.map(|ip| (member(ip), HostInfo::default()))).collect();
        rosters(&all, root.parse::<IpAddr>().unwrap().into()).map(|all| {
            all[0]
                .members
                .iter()
                .map(|it| it.address.ip().to_string())
                .collect::<Vec<_>>()
                .join(" ")
        })
    };
    let spanning = listed(["0.0.0.0", "0.0.0.0", "192.0.2.2"], "192.0.2.1");
    assert_eq!(spanning.unwrap(), "192.0.2.1 192.0.2.1 192.0.2.2");
    assert_eq!(listed(["::", "::", "::1"], "::").unwrap(), "::1 ::1 ::1");
    let error = listed(["0.0.0.0", "127.0.0.1", "192.0.2.2"], "192.0.2.1").unwrap_err();
    assert!(error.to_string().starts_with("rank 1 came by loopback"), "{error}");
}
