//! Each parser that faces a peer, a client or a file, as a [`Target`] for `scripts/fuzz.sh`.
//!
//! A check must not panic, hang or take much memory, whatever its bytes. Those of private parsers
//! live beside them, behind their crates' feature `fuzz`, so this crate knows no format of theirs.

mod files;
mod graphs;

use tensorlane_rendezvous_rdma as rendezvous;
use tensorlane_soft_roce::fuzz as soft_roce;
use tensorlane_transport as transport;
use tensorlane_verbs as verbs;

/// Something to fuzz.
pub struct Target {
    /// As `FUZZ_TARGET` gives it.
    pub name: &'static str,
    /// Says whether the bytes were accepted.
    pub check: fn(&[u8]) -> bool,
    /// Inputs to start from: what the real encoders give, or files in the repository.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(
    name: &'static str,
    check: fn(&[u8]) -> bool,
    seeds: fn() -> Vec<Vec<u8>>,
) -> Target {
    Target { name, check, seeds }
}

/// All of them.
pub static TARGETS: &[Target] = &[
    target("packet", soft_roce::check_packet, soft_roce::packet_seeds),
    target("traffic", soft_roce::check_traffic, soft_roce::traffic_seeds),
    target("mad", soft_roce::check_management, soft_roce::management_seeds),
    target("frame", |bytes| transport::tcp::check_frames(bytes) > 0, transport::frame_seeds),
    target("address", verbs::check_address, verbs::address_seeds),
    target("control", verbs::check_control, verbs::control_seeds),
    target("shm", transport::check_shm, transport::shm_seeds),
    target("link", tensorlane_cluster::check_link, tensorlane_cluster::link_seeds),
    target("offer", rendezvous::check_offer, rendezvous::offer_seeds),
    target("machine", rendezvous::check_machine, rendezvous::machine_seeds),
    target("manifest", rendezvous::check_manifest, rendezvous::manifest_seeds),
    target("opening", tensorlane_collective::check_opening, tensorlane_collective::opening_seeds),
    target("order", tensorlane_worker::check_message, tensorlane_worker::message_seeds),
    target("request", tensorlane_service::check_request, tensorlane_service::request_seeds),
    target("step", graphs::step, graphs::seeds),
    target("model", files::model, files::models),
    target("checkpoint", files::checkpoint, files::checkpoints),
    target("array", files::array, files::arrays),
];

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Their seeds include cases that TensorFlow rejects too.
    const WITH_BAD_SEEDS: [&str; 1] = ["step"];

    #[test]
    fn every_target_has_seeds_that_its_parser_accepts() {
        for Target { name, check, seeds } in TARGETS {
            let mut seeds = seeds();
            assert!(seeds.len() >= 3, "{name} has {} seeds", seeds.len());
            if WITH_BAD_SEEDS.contains(name) {
                Rng::with_seed(0).shuffle(&mut seeds);
                let accepted = seeds[..100].iter().filter(|seed| check(seed)).count();
                assert!(accepted > 50, "{name} accepts {accepted} of 100 seeds");
            } else {
                let refused = Vec::from_iter(seeds.iter().filter(|seed| !check(seed)));
                assert!(refused.is_empty(), "{name} refuses {refused:x?}");
            }
        }
    }

    /// A few mutations keep the targets working between runs of the fuzzer.
    #[test]
    fn damage_is_noticed_and_causes_no_panic() {
        for Target { name, check, seeds } in TARGETS {
            let seeds = seeds();
            let mut rng = Rng::with_seed(0);
            let mut is_refused = |_: &usize| {
                let mut bytes = seeds[rng.usize(..seeds.len())].clone();
                for _ in 0..rng.usize(1..8) {
                    let at = rng.usize(..bytes.len());
                    bytes[at] = rng.u8(..) >> rng.u8(..8);
                }
                if rng.u8(..4) == 0 {
                    bytes.truncate(rng.usize(..bytes.len()));
                }
                !check(&bytes)
            };
            let refused = (0..300).filter(&mut is_refused).count();
            assert!(refused >= 10, "{name} refuses only {refused} of 300 damaged inputs");
        }
    }
}
