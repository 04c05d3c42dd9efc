//! How long a device's queues are made, from its limits and the size of the job.

use tensorlane_base::{Result, ensure};

use super::info::DeviceInfo;
use crate::rc::device::{OWN_READS, READ_DEPTH, RECEIVES, SEND_DEPTH};

/// The most READs that a device's queue pairs post beyond their own. Each needs a place in the
/// completion queue, and this many keep some dozens of peers at full depth.
const MAX_SHARED_READS: usize = 8192;

#[derive(Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The receives for each peer.
    pub receives: usize,
    /// Those of the shared receive queue, if the device has one.
    pub shared_receives: Option<usize>,
    pub read_depth: usize,
    pub shared_reads: usize,
    /// The most rails at once, and the completions that they can all have together.
    pub rails: usize,
    pub completions: usize,
}

impl Sizes {
    /// For a rank with `peers` peers, and up to `queue_pairs` in a rail.
    pub fn of(device: &DeviceInfo, peers: usize, queue_pairs: usize) -> Result<Self> {
        let is_shared = device.max_receives >= 2 * RECEIVES.start();
        let most = if is_shared { device.max_receives / (peers + 1) } else { device.max_requests };
        let receives = most.clamp(*RECEIVES.start(), *RECEIVES.end());
        let read_depth = READ_DEPTH.min(device.max_requests.saturating_sub(SEND_DEPTH));
        let deep_reads = peers * queue_pairs * read_depth.saturating_sub(OWN_READS);
        let shared_reads = deep_reads.min(MAX_SHARED_READS).min(device.max_completions / 4);
        // When a queue pair fails, every request on it completes, signalled or not.
        let per_rail = receives + SEND_DEPTH + queue_pairs * OWN_READS;
        // A peer has up to three rails here while those to its other ports are tried.
        let rails = (3 * peers + 1).min((device.max_completions - shared_reads) / per_rail);
        ensure!(rails > 1 && read_depth > 0, ResourceExhausted, "its queues are too short");
        let shared_receives = (rails.min(peers + 1) * receives).min(device.max_receives);
        Ok(Self {
            receives,
            shared_receives: is_shared.then_some(shared_receives),
            read_depth,
            shared_reads,
            rails,
            completions: rails * per_rail + shared_reads,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mlx5() -> DeviceInfo {
        let limits = DeviceInfo::default();
        DeviceInfo {
            max_receives: 32767,
            max_requests: 32768,
            max_completions: 4_194_303,
            ..limits
        }
    }

    #[test]
    fn a_large_job_gets_fewer_receives_for_each_peer_and_a_small_one_deep_queues_for_all() {
        let small = Sizes::of(&mlx5(), 3, 2).unwrap();
        assert_eq!((small.receives, small.shared_reads), (24, 3 * 2 * (READ_DEPTH - OWN_READS)));
        let large = Sizes::of(&mlx5(), 4000, 2).unwrap();
        assert_eq!((large.receives, large.shared_reads, large.rails), (8, 8192, 12_001));
        assert!(large.shared_receives <= Some(32767) && large.completions < 900_000);
    }

    #[test]
    fn a_device_needs_no_shared_receive_queue_but_room_for_a_read() {
        let e810 = Sizes::of(&DeviceInfo { max_receives: 0, ..mlx5() }, 4000, 1).unwrap();
        assert_eq!((e810.receives, e810.shared_receives), (24, None));
        assert!(Sizes::of(&DeviceInfo { max_requests: SEND_DEPTH, ..mlx5() }, 1, 1).is_err());
    }
}
