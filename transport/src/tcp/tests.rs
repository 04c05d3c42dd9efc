//! A provider against strangers and peers that break the rules, played by plain sockets.

use std::io::{Read as _, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use rustix::net::sockopt::tcp_congestion;

use super::frame::Frame;
use super::stream::is_loopback;
use super::*;
use crate::Span;

const PROOFS: Proofs = Proofs { ours: [1; 32], theirs: [2; 32] };

struct Host {
    tcp: Tcp,
    region: Arc<Region>,
}

impl Host {
    fn new() -> Self {
        let mut tcp = Tcp::new(0, IpAddr::V4(Ipv4Addr::LOCALHOST), &Settings::default()).unwrap();
        let region = Arc::new(Region::new(4096).unwrap());
        tcp.register(&region).unwrap();
        Self { tcp, region }
    }

    fn until<T>(&mut self, mut done: impl FnMut(&Tcp, Option<Event>) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            let event = self.tcp.poll(&mut [0; MAX_MESSAGE]);
            if let Some(outcome) = done(&self.tcp, event) {
                return outcome;
            }
            assert!(start.elapsed() < Duration::from_secs(120), "no progress");
        }
    }

    fn listen(&mut self, peer: Rank) -> SocketAddr {
        let address = self.tcp.open(peer, PROOFS).unwrap();
        self.tcp.connect(peer, &[&PROOFS.theirs[..], &[0]].concat()).unwrap();
        postcard::from_bytes::<([u8; 32], Option<SocketAddr>)>(&address).unwrap().1.unwrap()
    }

    fn admit(&mut self, peer: Rank, address: SocketAddr) -> [TcpStream; 2] {
        let mut streams =
            [0, 1].map(|kind| connect_and_write(address, &[&[kind], &PROOFS.theirs[..]].concat()));
        self.until(|_, event| matches!(event, Some(Event::Connected { .. })).then_some(()));
        streams.iter_mut().for_each(|stream| stream.read_exact(&mut [0; 33]).unwrap());
        assert_eq!(self.tcp.expose(peer, self.region.id()), Ok(true));
        streams
    }

    fn connect(&mut self, peer: Rank) -> [TcpStream; 2] {
        let address = self.listen(peer);
        self.admit(peer, address)
    }
}

fn connect_and_write(address: SocketAddr, words: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(words).unwrap();
    stream
}

fn bytes(frame: Frame<'_>) -> Vec<u8> {
    frame.emit(|parts| parts.concat())
}

#[test]
fn strangers_learn_nothing_and_do_not_keep_the_peer_out() {
    let mut host = Host::new();
    let address = host.listen(1);
    let _silent: Vec<_> = (0..40).map(|_| connect_and_write(address, b"")).collect();
    let talkers = [&[0; 33][..], &[b'G'; 33], &[&[0], &PROOFS.ours[..]].concat()];
    for mut talker in talkers.map(|words| connect_and_write(address, words)) {
        talker.set_nonblocking(true).unwrap();
        assert_eq!(host.until(|_, _| talker.read(&mut [0]).ok()), 0);
    }
    assert!(host.tcp.shared.counters.refused >= 3 + 8);
    host.admit(1, address);
    assert!(TcpStream::connect(address).is_err(), "the port must close, so nobody can replay");
}

/// F18.
#[test]
fn a_peer_that_breaks_a_rule_is_refused_and_counted_and_another_goes_on() {
    let mut host = Host::new();
    let [mut honest, _bulk] = host.connect(1);
    let span = Span { region: host.region.id(), offset: 0, len: 4096 };
    let hidden = Arc::new(Region::new(4096).unwrap());
    host.tcp.register(&hidden).unwrap();
    let request = |span| bytes(Frame::ReadRequest(StreamKind::Bulk, span));
    let cases = [
        (StreamKind::Control, request(Span { region: u64::MAX, ..span }), "is not exposed"),
        (StreamKind::Control, request(Span { region: hidden.id(), ..span }), "is not exposed"),
        (StreamKind::Control, request(Span { len: 4097, ..span }), "lie outside"),
        (StreamKind::Control, request(Span { offset: 2, len: usize::MAX, ..span }), "lie outside"),
        (
            StreamKind::Control,
            request(span).repeat(2 * super::shared::MAX_REQUESTS),
            "reads waiting",
        ),
        (StreamKind::Control, bytes(Frame::Acknowledgement(1)), "never sent"),
        (StreamKind::Control, vec![1, 0, 0xff, 0xff, 0, 0, 0, 0], "malformed"),
        (StreamKind::Control, bytes(Frame::ReadResponse(b"unasked")), "not asked for"),
        (StreamKind::Bulk, b"unasked".to_vec(), "not asked for"),
    ];
    for (number, (kind, words, why)) in cases.into_iter().enumerate() {
        let streams = host.connect(2 + number);
        let mut stream = streams[kind as usize].try_clone().unwrap();
        // The words may be more than the socket holds, and be refused before the last.
        std::thread::spawn(move || {
            stream.write_all(&words).and_then(|()| stream.shutdown(std::net::Shutdown::Write))
        });
        let (peer, error) = host.until(|_, event| match event {
            Some(Event::Failed { peer, error }) => Some((peer, error)),
            _ => None,
        });
        assert!(peer == 2 + number && error.to_string().contains(why), "{error}");
        assert_eq!(host.tcp.shared.counters.refused, 1 + number as u64);

        honest
            .write_all(&bytes(Frame::ReadRequest(StreamKind::Control, Span { len: 8, ..span })))
            .unwrap();
        honest.set_nonblocking(true).unwrap();
        let mut answer = [0xff; 16];
        host.until(|_, _| honest.read(&mut answer).ok());
        assert_eq!(answer[..], bytes(Frame::ReadResponse(&[0; 8])));
    }
}

#[test]
fn both_ends_of_a_stream_on_loopback_use_reno() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let connected = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (accepted, _) = listener.accept().unwrap();
    for socket in [connected, accepted] {
        let open = || socket.try_clone().map(mio::net::TcpStream::from_std);
        let _stream = Stream::new(Private::open(open).unwrap());
        assert_eq!(tcp_congestion(&socket).unwrap(), "reno");
    }
}

#[test]
fn only_a_connection_that_cannot_leave_the_host_counts_as_loopback() {
    let cases = [
        ("127.0.0.1", "127.0.0.2", true),
        ("::1", "::1", true),
        ("::ffff:127.0.0.1", "::ffff:127.0.0.2", true),
        ("192.0.2.1", "192.0.2.1", true),
        ("192.0.2.1", "192.0.2.2", false),
        ("2001:db8::1", "2001:db8::2", false),
    ];
    for (local, remote, expected) in cases {
        let found = is_loopback(local.parse().unwrap(), remote.parse().unwrap());
        assert_eq!(found, expected, "from {local} to {remote}");
    }
}
