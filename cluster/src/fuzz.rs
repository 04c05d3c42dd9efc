//! The fuzz target for the bytes that a rank receives while joining and on its links.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tensorlane_base::{Report, Settings, error};

use crate::frame::{
    Door, Frame, Hello, HostInfo, Join, Listing, Member, News, Payload, Request, UNNUMBERED,
};
use crate::handshake::{Handshake, Step};
use crate::keyring::{Credential, Keyring};
use crate::meeting::Ticket;
use crate::meeting::invitation::{Host, Invitation};
use crate::meeting::pmi::field_of;
use crate::membership::{End, Membership, Output, ROOT_LINK, accepted_link};

const SIZE: usize = 3;
const TICKET: u64 = 1;
const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

/// Parses `bytes` three ways: as a ticket or a PMI reply with an invitation, as a handshake step, and as a
/// series of frames. Each frame follows a byte that picks its link and the next event. Returns
/// whether any of the three is valid.
pub fn check_link(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let is_invitation = Invitation::parse(field_of(&text, "value").unwrap_or(&text)).is_ok();
    let step = postcard::take_from_bytes::<Step>(bytes);
    let is_step = step.as_ref().is_ok_and(|(_, rest)| rest.is_empty());
    if let Ok((step, _)) = step {
        let mut listener = Handshake::listening([0; 16]);
        let _ = listener.advance(&keyring("a secret"), step, drop);
        assert!(!listener.is_done());
    }
    let are_frames = (0..2).filter(|&rank| feed_frames(rank, bytes)).count() > 0;
    is_invitation || text.parse::<Ticket>().is_ok() || is_step || are_frames
}

fn keyring(secret: &str) -> Keyring {
    Keyring::new(secret.into(), None)
}

fn member(rank: usize) -> Membership {
    let me = Member { address: ADDRESS, ipv6: None, incarnation: 1 };
    let mut it = Membership::new(
        rank,
        SIZE,
        me,
        HostInfo::default(),
        ADDRESS,
        keyring("a secret"),
        &Settings::default(),
    );
    if it.seeks_root() {
        it.handle_connected(ROOT_LINK);
        it.handle_authenticated(ROOT_LINK);
    }
    it
}

fn door() -> Door {
    let addresses = vec![ADDRESS.ip()];
    Door { ticket: TICKET, size: SIZE, host: "head".into(), network: 0, addresses, port: 1 }
}

fn feed_frames(rank: usize, mut bytes: &[u8]) -> bool {
    let mut it = member(rank);
    while let Ok(((what, frame), rest)) = postcard::take_from_bytes::<(u8, _)>(bytes) {
        let link = usize::from(what & 7);
        let credential = if link == 7 { Credential::Ticket(TICKET) } else { Credential::Job };
        it.handle_frame(link, credential, frame);
        match what >> 3 {
            1 => {
                it.handle_elapsed(it.pause().max(Duration::from_millis(1)));
                it.handle_timers();
            }
            2 => it.handle_end(link, End::Closed),
            3 => it.send(SIZE - 1, Vec::new()),
            4 => it.handle_end(link, End::Broken(error!(Unavailable, "it was reset"))),
            5 => it.handle_end(link, End::Refused(error!(Unavailable, "it was refused"))),
            6 => it.handle_connected(link),
            7 => it.handle_authenticated(link),
            8 => it.leave(None),
            9 => it.handle_door((0, 0), Duration::MAX, Ok(door())),
            10 => it.acknowledge(SIZE),
            _ => {}
        }
        while let Some(output) = it.poll_output() {
            if let Output::Joined(Ok(roster)) = output {
                let neighbours = Vec::from_iter(roster.neighbours.values().flatten().copied());
                assert!(neighbours.contains(&rank) && neighbours.iter().all(|&it| it < SIZE));
                assert_eq!(roster.members.len(), SIZE);
            }
        }
        bytes = rest;
    }
    bytes.is_empty()
}

/// The frames that `it` has to send, each with its link.
fn sent(it: &mut Membership) -> Vec<(usize, Frame)> {
    let frame = |output| if let Output::Send(link, it) = output { Some((link, it)) } else { None };
    std::iter::from_fn(|| it.poll_output()).filter_map(frame).collect()
}

fn record(link: usize, frame: &Frame) -> Vec<u8> {
    postcard::to_stdvec(&(link as u8, frame)).unwrap()
}

/// The seeds: an invitation, the steps of a handshake, and the frames that ranks 0 and 1 receive as
/// a job forms, followed by each kind of later frame.
pub fn link_seeds() -> Vec<Vec<u8>> {
    let addresses = vec![ADDRESS.ip(), Ipv6Addr::LOCALHOST.into()];
    let invitation = Invitation::new(&Host::examine().unwrap(), addresses, ADDRESS).unwrap().emit();
    let mut seeds =
        vec![format!("cmd=get_result rc=0 value={invitation}").into(), invitation.into()];

    seeds.push(Ticket::new(door(), &"a secret".into()).to_string().into());

    // These use a different secret from `check_link`, which must refuse them.
    let mut ends = [Handshake::calling([1; 16], Credential::Job), Handshake::listening([2; 16])];
    let mut next = Some(Step::Challenge([2; 16]));
    while let Some(step) = next.take() {
        seeds.push(postcard::to_stdvec(&step).unwrap());
        ends[0].advance(&keyring("another"), step, |reply| next = Some(reply)).unwrap();
        ends.reverse();
    }

    let mut root = member(0);
    let mut to_root = Vec::new();
    for rank in 1..SIZE {
        for (_, frame) in sent(&mut member(rank)) {
            to_root.extend(record(accepted_link(rank), &frame));
            root.handle_frame(accepted_link(rank), Credential::Job, frame);
        }
    }
    let answers = sent(&mut root).into_iter().filter(|(link, _)| *link == accepted_link(1));
    let to_first = Vec::from_iter(answers.flat_map(|(_, frame)| record(ROOT_LINK, &frame)));
    assert!(!to_first.is_empty(), "the job did not form");
    let member = Member { address: ADDRESS, ipv6: None, incarnation: 9 };
    let listing = Listing { rank: SIZE, member, ticket: Some(TICKET), replaces: None };
    let data = |payload| Frame::Data { number: 1, received: 0, payload };
    for frame in [
        data(Payload::News(News::Listed(listing))),
        data(Payload::News(News::Lost(2, Report::from(&error!(Unavailable, "it died"))))),
        data(Payload::CallMe(2)),
        data(Payload::Request(1, Request::Detach(SIZE))),
        Frame::Later,
        Frame::Heartbeat { received: 1, is_stuck: true },
        Frame::Data { number: 1, received: 1, payload: Payload::Overdue },
        Frame::Data { number: 1, received: 0, payload: Payload::Message(b"a signal".into()) },
        Frame::Inquiry(2),
        Frame::Gone(2),
        Frame::Goodbye(None),
        Frame::Goodbye(Some(Report::from(&error!(Aborted, "it gave up")))),
    ] {
        seeds.push([&to_root[..], &record(accepted_link(1), &frame)].concat());
        seeds.push([&to_first[..], &record(ROOT_LINK, &frame)].concat());
    }
    let hello = Hello {
        rank: 2,
        size: SIZE,
        incarnation: 1,
        your_incarnation: Some(1),
        generation: 1,
        is_lifeline: false,
        neighbour_at: None,
        epoch: 0,
    };
    // A link, its lifeline, and the link that replaces both.
    let hellos = [hello, Hello { is_lifeline: true, ..hello }, Hello { generation: 2, ..hello }];
    let calls =
        (0..).zip(hellos).flat_map(|(count, it)| record(accepted_link(count), &Frame::Hello(it)));
    seeds.push(to_first.into_iter().chain(calls).collect());
    // Rank 0 issues a ticket, and its holder attaches.
    let hello = Hello { rank: UNNUMBERED, incarnation: 9, your_incarnation: None, ..hello };
    let join = Join { member, host_info: HostInfo::default(), root: ADDRESS.ip().into() };
    let join = Frame::Data { number: 0, received: 0, payload: Payload::Join(join) };
    let issue = record(9 << 3 | 1, &Frame::Later);
    seeds.push([to_root, issue, record(7, &Frame::Hello(hello)), record(7, &join)].concat());
    seeds
}
