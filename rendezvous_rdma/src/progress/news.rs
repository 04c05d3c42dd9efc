//! Passing the cluster's events to the machine.

use tensorlane_base::error;
use tensorlane_cluster::Event;

use super::engine::State;
use crate::limits::raise_descriptor_limit;

impl State {
    /// Takes in all that the cluster has to tell.
    pub fn attend_to_cluster(&mut self) {
        let Self { machine, cluster, .. } = self;
        while let Some(event) = cluster.poll_event() {
            match event {
                Event::Down(rank, error) => machine.handle_down(rank, error),
                Event::Message(rank, bytes) => match postcard::from_bytes(&bytes) {
                    Ok(signal) => machine.handle_signal(rank, signal),
                    Err(_) => machine.drop_peer(rank, error!(Internal, "a signal is malformed")),
                },
                Event::Listed(newcomer) => {
                    machine.handle_listed(*newcomer);
                    let attached = machine.coordinator().turnover().listed().count();
                    raise_descriptor_limit(cluster.size() + attached + 1);
                }
                Event::Announced(rank) => machine.handle_announced(rank),
            }
        }
        machine.seat_replacements();
        while let Some(rank) = machine.poll_ready() {
            cluster.acknowledge(rank);
        }
    }
}
