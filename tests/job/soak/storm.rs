//! Faults of the network that are all shorter than the peer timeout, and so excuse no error.

use std::thread;
use std::time::Duration;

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

/// Strikes every host at once, each in its own way, and then leaves the network alone for a while.
/// `first` says which of the blows the first host gets.
pub fn strike(network: &Network, hosts: &[Host], first: usize, rng: &mut Rng) -> Vec<Blow> {
    let longest = match rng.u8(..20) {
        0 => PEER_TIMEOUT - Duration::from_secs(2),
        _ => Duration::from_millis(500),
    };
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
    thread::sleep(longest.mul_f64(0.5 + rng.f64() / 2.0));
    blows
}
