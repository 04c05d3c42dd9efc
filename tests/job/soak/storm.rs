//! Faults of the network that are all shorter than the peer timeout, and so excuse no error.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::PEER_TIMEOUT;
use crate::harness::*;

/// What strikes one host.
#[derive(Clone, Copy, Debug)]
pub enum Blow {
    /// A port loses its link, which the host notices.
    Flap,
    /// The switches drop all that it sends and is sent.
    Outage,
    /// Its TCP connections are reset.
    Reset,
    /// One switch does.
    LostRail,
}

pub const BLOWS: [Blow; 4] = [Blow::Flap, Blow::Outage, Blow::Reset, Blow::LostRail];

/// Outages that are closer than this may count as one. ARP asks only once a second, and so can miss
/// every shorter gap.
const CALM: Duration = Duration::from_secs(2);
/// The longest outage that must be survived.
const LONG: Duration = PEER_TIMEOUT.saturating_sub(CALM);
const SHORT: Duration = Duration::from_millis(500);

/// One long fault on every host, or short ones in quick succession until `is_over`. All of them end
/// within [`LONG`], and a calm follows. `first` says which of the blows the first host gets.
pub fn burst(
    network: &Network,
    hosts: &[Host],
    first: usize,
    rng: &mut Rng,
    is_over: impl Fn() -> bool,
) -> Vec<Blow> {
    let start = Instant::now();
    let longest = if rng.u8(..5) == 0 { LONG } else { SHORT };
    let mut blows = Vec::new();
    loop {
        blows.extend(strike(network, hosts, first + blows.len(), longest, rng));
        let gap = SHORT.mul_f64(0.5 + rng.f64() / 2.0);
        thread::sleep(gap);
        if is_over() || start.elapsed() + longest > LONG {
            thread::sleep(CALM - gap);
            return blows;
        }
    }
}

/// Strikes every host at once, each in its own way.
fn strike(
    network: &Network,
    hosts: &[Host],
    first: usize,
    longest: Duration,
    rng: &mut Rng,
) -> Vec<Blow> {
    let blows = Vec::from_iter(BLOWS.into_iter().cycle().skip(first).take(hosts.len()));
    thread::scope(|scope| {
        for ((host, number), &blow) in hosts.iter().zip(1..).zip(&blows) {
            // Starting the commands takes time too.
            let time = longest.mul_f64(0.9 * rng.f64());
            let ports = [(format!("port{number}"), "rail0"), (format!("second{number}"), "rail1")];
            let rail = rng.usize(..2);
            let struck = if let Blow::Outage = blow { &ports[..] } else { &ports[rail..=rail] };
            let set = |state: &dyn Fn(&str) -> String| -> String {
                struck
                    .iter()
                    .map(|(port, rail)| format!("link set {port} {}\n", state(rail)))
                    .collect()
            };
            let [before, after] = match blow {
                Blow::Flap => [set(&|_| "down".into()), set(&|_| "up".into())],
                _ => [set(&|_| "nomaster".into()), set(&|rail| format!("master {rail}"))],
            };
            scope.spawn(move || match blow {
                Blow::Reset => host.reset_tcp(time / 4),
                _ => {
                    let batch = format!(
                        "printf '{before}'; sleep {}; printf '{after}'",
                        time.as_secs_f64()
                    );
                    network.shell(&format!("({batch}) | ip -batch -"));
                }
            });
        }
    });
    blows
}
