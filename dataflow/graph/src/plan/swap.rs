//! Swapping the work of pairs of devices, so that those with the most traffic between them are
//! closest.
//!
//! List scheduling picks a branch's device before it knows which devices the branch will exchange
//! tensors with.

use std::collections::BTreeMap;

use super::cost_graph::{CostGraph, TransferCosts};

/// Each pass tries every pair. Few are needed, and more would make planning cubic in the devices.
const PASSES: usize = 4;

/// For each device, the one that should take over its nodes. `devices` is indexed by node, and only
/// the `movable` devices change.
pub fn swaps(
    flow: &CostGraph,
    devices: &[usize],
    movable: &[bool],
    links: TransferCosts<'_>,
) -> Vec<usize> {
    let count = movable.len();
    let mut traffic = vec![BTreeMap::<usize, f64>::new(); count];
    for (from, to, bytes) in flow.transfers(devices) {
        *traffic[from].entry(to).or_default() += bytes;
        *traffic[to].entry(from).or_default() += bytes;
    }
    let cost = |permutation: &[usize], pair: [usize; 2]| -> f64 {
        let edges =
            pair.into_iter().flat_map(|from| traffic[from].iter().map(move |it| (from, it)));
        edges
            .map(|(from, (&to, &bytes))| links.cost(permutation[from], permutation[to], bytes))
            .sum()
    };
    let mut permutation: Vec<_> = (0..count).collect();
    let busy: Vec<_> = (0..count).filter(|&it| movable[it] && !traffic[it].is_empty()).collect();
    for _ in 0..PASSES {
        let before = permutation.clone();
        for (a, b) in busy.iter().flat_map(|&a| (0..count).map(move |b| (a, b))) {
            if movable[b] && links.0[permutation[a]].cores == links.0[permutation[b]].cores {
                let old = cost(&permutation, [a, b]);
                permutation.swap(a, b);
                if cost(&permutation, [a, b]) >= old {
                    permutation.swap(a, b);
                }
            }
        }
        if permutation == before {
            break;
        }
    }
    permutation
}
