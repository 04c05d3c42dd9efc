//! Barriers and the store, among the transfers.

use tensorlane_base::{ErrorKind, Rank};
use tensorlane_cluster::coordination::Rpc;

use super::flow::NAMES;
use super::world::{Node, World};

impl World {
    pub fn coordinate(&mut self, node: &mut Node, other: Rank, name: usize) {
        let key = NAMES[name].0;
        match self.rng.u8(..8) {
            0..4 => self.enter_barrier(node),
            4 => self.set_value(node, key),
            5 | 6 => self.start_rpc(node, Rpc::Get(other, key.into())),
            _ => {
                if let Some((call, _, is_cancelled)) = self.rng.choice(&mut node.rpcs) {
                    *is_cancelled = true;
                    node.machine.coordinate(|it| it.cancel_call(*call));
                }
            }
        }
    }

    /// Unless the rank is in one already.
    pub fn enter_barrier(&mut self, node: &mut Node) {
        let barrier = node.machine.coordinator().next_barrier();
        let Rpc::Barrier { number, .. } = barrier else { unreachable!() };
        if !node.rpcs.iter().any(|(_, rpc, _)| matches!(rpc, Rpc::Barrier { .. })) {
            self.barriers_entered[node.machine.transfers.rank()] = number + 1;
            self.start_rpc(node, barrier);
        }
    }

    /// A value says whose it is, under which key, and how often that has been set.
    pub fn set_value(&mut self, node: &mut Node, key: &str) {
        let rank = node.machine.transfers.rank();
        let version = self.values.entry((rank, key.into())).or_default();
        *version = version.saturating_add(1);
        let value = vec![rank as u8, key.as_bytes()[0], *version];
        self.start_rpc(node, Rpc::Set(key.into(), value));
    }

    fn start_rpc(&mut self, node: &mut Node, rpc: Rpc) {
        match node.machine.coordinate(|it| it.start_call(0, rpc.clone())) {
            Ok(call) => node.rpcs.push((call, rpc, false)),
            Err(error) => assert!(self.faulty, "{error}"),
        }
    }

    pub fn collect_replies(&mut self, node: &mut Node) {
        let done = node.rpcs.extract_if(.., |it| node.machine.coordinator().is_done(it.0));
        for (call, rpc, is_cancelled) in Vec::from_iter(done) {
            match (node.machine.coordinate(|it| it.end_call(call)), rpc) {
                (Ok(_), Rpc::Barrier { number, .. }) => {
                    let have_all_come =
                        self.barriers_entered.iter().all(|&entered| entered > number);
                    assert!(
                        have_all_come,
                        "barrier {number} passed early: {:?}",
                        self.barriers_entered
                    );
                    self.coverage.barriers += 1;
                }
                (Ok(value), Rpc::Get(setter, key)) => {
                    assert_eq!(value[..2], [setter as u8, key.as_bytes()[0]], "another's value");
                    assert!(
                        (1..=self.values[&(setter, key)]).contains(&value[2]),
                        "a value nobody set"
                    );
                    self.coverage.values += 1;
                }
                (Ok(_), _) => {}
                (Err(error), rpc) => {
                    let was_late = is_cancelled && error.kind() == ErrorKind::DeadlineExceeded;
                    assert!(self.faulty || was_late, "{rpc:?} failed for no reason: {error}");
                }
            }
        }
    }
}
