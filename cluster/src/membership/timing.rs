//! How often a rank sends heartbeats and dials, given its peer timeout.
//!
//! An outage must be survived if it ends 2 s before the timeout. Those 2 s cover the heartbeat
//! interval before it (500 ms), an ARP request that waits to be sent again after it (1 s), the wait
//! for the next SYN (200 ms), and two sweeps (100 ms). That leaves 200 ms for the handshake.

use std::time::Duration;

use tensorlane_base::Settings;

const HEARTBEAT: Duration = Duration::from_millis(500);
const REDIAL: Duration = Duration::from_millis(200);
const SWEEP: Duration = Duration::from_millis(50);
const STUCK: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
pub struct Timing {
    pub peer_timeout: Duration,
    /// Between heartbeats.
    pub heartbeat: Duration,
    /// Between attempts to connect, while none gets through.
    pub redial: Duration,
    /// Between looks at a peer that has no working link.
    pub sweep: Duration,
    /// The silence after which a link is to be replaced.
    pub stuck: Duration,
}

impl Timing {
    pub fn new(settings: &Settings) -> Self {
        let peer_timeout = settings.peer_timeout;
        let heartbeat = HEARTBEAT.min(peer_timeout / 20);
        Self {
            peer_timeout,
            heartbeat,
            redial: REDIAL,
            sweep: SWEEP.min(heartbeat),
            stuck: STUCK.min(peer_timeout / 3),
        }
    }
}
