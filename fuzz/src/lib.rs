//! Each parser that faces a peer, a client or a file, as a [`Target`] for `scripts/fuzz.sh`.
//!
//! A check must not panic, hang or take much memory, whatever its bytes. Those of private parsers
//! live beside them, behind their crates' feature `fuzz`, so this crate knows no format of theirs.

mod files;
mod graphs;

/// Something to fuzz.
pub struct Target {
    /// As `FUZZ_TARGET` gives it.
    pub name: &'static str,
    /// Says whether the bytes were accepted.
    pub check: fn(&[u8]) -> bool,
    /// Inputs to start from. Short messages need none.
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
    target("packet", tensorlane_verbs::roce::check_packet, Vec::new),
    target("frame", |bytes| tensorlane_verbs::tcp::check_frames(bytes) > 0, Vec::new),
    target("address", tensorlane_verbs::check_address, Vec::new),
    target("control", tensorlane_verbs::check_control, Vec::new),
    target("shm", tensorlane_verbs::check_shm, Vec::new),
    target("link", tensorlane_cluster::check_link, Vec::new),
    target("offer", tensorlane_rendezvous_rdma::check_offer, Vec::new),
    target("machine", tensorlane_rendezvous_rdma::check_machine, Vec::new),
    target("manifest", tensorlane_rendezvous_rdma::check_manifest, Vec::new),
    target("opening", tensorlane_collective::check_opening, Vec::new),
    target("order", tensorlane_worker::check_message, Vec::new),
    target("request", tensorlane_master::grpc::check_request, Vec::new),
    target("step", graphs::step, graphs::seeds),
    target("model", files::model, files::models),
    target("checkpoint", files::checkpoint, files::checkpoints),
    target("array", files::array, files::arrays),
];

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// A few mutations of each seed keep the targets working between runs of the fuzzer.
    #[test]
    fn most_seeds_are_accepted_and_no_damage_causes_a_panic() {
        let mut rng = Rng::with_seed(0);
        for Target { name, check, seeds } in TARGETS {
            let mut seeds = seeds();
            rng.shuffle(&mut seeds);
            seeds.truncate(100);
            let accepted = seeds.iter().filter(|seed| check(seed)).count();
            assert!(2 * accepted >= seeds.len(), "{name} accepts {accepted} of {}", seeds.len());
            for _ in 0..300 {
                let mut bytes = rng.choice(&seeds).cloned().unwrap_or(vec![0; rng.usize(1..100)]);
                for _ in 0..rng.usize(1..8) {
                    let at = rng.usize(..bytes.len());
                    bytes[at] = rng.u8(..) >> rng.u8(..8);
                }
                check(&bytes);
            }
        }
    }
}
