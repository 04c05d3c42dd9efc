//! Generated machines, read by hwloc and divided.

#[path = "../../tests/support/topology.rs"]
mod generated;

use generated::*;
use tensorlane_topology::{Allowance, Share, divide, read_xml, show_ranges};

/// Each rank's share, as `node cpus nics bus-of-gpu`. `restrict` narrows each rank's allowance.
fn shares_within(xml: &str, ranks: usize, restrict: impl Fn(usize, &mut Allowance)) -> Vec<String> {
    let (machine, all) = read_xml(xml).unwrap();
    let mut allowances = vec![all; ranks];
    allowances.iter_mut().enumerate().for_each(|(rank, it)| restrict(rank, it));
    let show = |Share { numa, cpus, nics, gpu }: Share| {
        let cpus = show_ranges(&cpus);
        let nics = nics.join("+");
        let gpu = gpu.map_or(String::new(), |it| format!("gpu{}", &it[6..7]));
        format!("{numa} {cpus} {nics} {gpu}").split_whitespace().collect::<Vec<_>>().join(" ")
    };
    divide(&machine, &allowances).into_iter().map(show).collect()
}

fn shares(xml: &str, ranks: usize) -> Vec<String> {
    shares_within(xml, ranks, |_, _| {})
}

/// F12.
#[test]
fn eight_ranks_on_two_sockets_share_their_nearest_nics_evenly() {
    let expected = (0..8)
        .map(|rank| format!("{} {rank},{} nic{}", rank / 4 * 8, rank + 8, rank / 4 * 2 + rank % 2));
    assert_eq!(shares(&two_sockets("n|n", "nn"), 8), Vec::from_iter(expected));
    assert_eq!(
        shares(&two_sockets("n|n", "nn"), 2),
        ["0 0-3,8-11 nic0+nic1", "8 4-7,12-15 nic2+nic3"]
    );
}

#[test]
fn a_switch_is_nearer_than_a_host_bridge_and_that_than_a_node() {
    let nics = |bus| shares(&two_sockets(bus, "n"), 1)[0].split(' ').nth(2).unwrap().to_owned();
    let buses = ["n|n gn", "n|n g", "n|n|g", "g"];
    assert_eq!(buses.map(nics), ["nic2", "nic1", "nic0+nic1", "nic0"]);
}

#[test]
fn a_node_with_no_nic_takes_the_nearest_and_the_least_used() {
    let sockets = [(0, "n"), (1, ""), (2, ""), (3, "n")].map(|(number, bus)| Socket {
        number,
        cores: 1,
        bus,
    });
    let nics = |distances: &[u64], ranks| {
        let all = shares(&machine(&sockets, distances), ranks);
        Vec::from_iter(all.iter().map(|share| &share[share.len() - 1..])).concat()
    };
    let crossed = [10, 32, 16, 32, 32, 10, 32, 16, 16, 32, 10, 32, 32, 16, 32, 10];
    assert_eq!([nics(&crossed, 4), nics(&[], 4), nics(&[], 2)], ["0101", "0011", "01"]);
}

#[test]
fn each_rank_has_a_gpu_of_its_own_and_fewer_ranks_spread_out() {
    let xml = two_sockets("ggn|ggn", "gn");
    let five = [
        "0 0,8 nic0 gpu1",
        "0 1,9 nic0 gpu2",
        "0 2,10 nic1 gpu4",
        "0 3,11 nic1 gpu5",
        "8 4-7,12-15 nic2 gpu7",
    ];
    assert_eq!(shares(&xml, 5), five);
    assert_eq!(shares(&xml, 3), ["0 0-1,8-9 nic0 gpu1", "0 2-3,10-11 nic1 gpu4", five[4]]);
}

#[test]
fn ranks_get_cores_then_threads_and_past_that_share_everything() {
    let xml = machine(&[Socket { number: 0, cores: 2, bus: "" }], &[]);
    assert_eq!(shares(&xml, 2), ["0 0,2", "0 1,3"]);
    assert_eq!(shares(&xml, 4), ["0 0", "0 2", "0 1", "0 3"]);
    assert_eq!(shares(&xml, 5), ["0 0-3"; 5]);
    assert_eq!(shares(&two_sockets("", "n"), 1), ["8 0-15 nic0"]);
}

#[test]
fn launchers_masks_are_kept_to() {
    let xml = two_sockets("gn|gn", "gn|gn");
    // Open MPI deals ranks to sockets in turn.
    let by_socket =
        shares_within(&xml, 4, |rank, it| it.cpus.retain(|cpu| cpu % 8 / 4 == rank % 2));
    assert_eq!(
        by_socket,
        [
            "0 0-1,8-9 nic0 gpu1",
            "8 4-5,12-13 nic2 gpu5",
            "0 2-3,10-11 nic1 gpu3",
            "8 6-7,14-15 nic3 gpu7"
        ]
    );
    // The one rank that is near the second socket's GPUs has its pick before a far one.
    let by_core = shares_within(&xml, 4, |rank, it| it.cpus = vec![[0, 1, 2, 4][rank]]);
    assert_eq!(by_core, ["0 0 nic0 gpu1", "0 1 nic1 gpu3", "0 2 nic3 gpu7", "8 4 nic2 gpu5"]);
    // Slurm's --gpus-per-task, with cores in common and memory on one node.
    let by_gpu = shares_within(&xml, 2, |rank, it| {
        (it.gpus, it.nodes) = (vec![it.gpus[3 - rank].clone()], vec![0])
    });
    assert_eq!(by_gpu, ["0 4-5,12-13 nic3 gpu7", "0 6-7,14-15 nic2 gpu5"]);
}

/// F19.
#[test]
fn no_share_ever_leaves_its_allowance() {
    let (machine, all) = read_xml(&two_sockets("ggn|n", "g n")).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut kinds = vec![all.clone(); rng.usize(1..4)];
        for Allowance { cpus, nodes, gpus } in &mut kinds {
            let cpu = rng.usize(..16);
            let node = nodes[rng.usize(..2)];
            cpus.retain(|&it| it == cpu || rng.u8(..4) == 0);
            nodes.retain(|&it| it == node || rng.bool());
            gpus.retain(|_| rng.bool());
        }
        let allowances =
            Vec::from_iter((0..rng.usize(1..12)).map(|_| rng.choice(&kinds).unwrap().clone()));
        for (share, it) in divide(&machine, &allowances).iter().zip(&allowances) {
            assert!(!share.cpus.is_empty() && share.cpus.iter().all(|cpu| it.cpus.contains(cpu)));
            assert!(it.nodes.contains(&share.numa) && !share.nics.is_empty());
            assert!(share.gpu.as_ref().map_or(it.gpus.is_empty(), |gpu| it.gpus.contains(gpu)));
        }
    }
}
