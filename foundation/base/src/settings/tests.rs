use super::env::VISIBLE_GPUS;
use super::*;
use crate::Result;

fn parse(vars: &[(&str, &str)]) -> Result<(Settings, Vec<String>)> {
    Settings::parse(vars.iter().map(|(name, value)| (name.into(), value.into())))
}

#[test]
fn values_are_read_as_people_type_them() {
    let vars =
        [(PEER_TIMEOUT, " 1m 30s\r"), (ARENA_LIMIT, "1.5 GiB"), (TRANSPORT, "SHM"), (SPIN, "")];
    let (settings, warnings) = parse(&vars).unwrap();
    assert_eq!(settings.peer_timeout, Duration::from_secs(90));
    assert_eq!(settings.arena_limit, Some(3 << 29));
    assert_eq!(settings.transport, Some(Transport::Shm));
    assert_eq!(settings.spin, Settings::default().spin);
    assert!(settings.job.is_none() && warnings.is_empty());
}

#[test]
fn binding_is_a_switch_or_a_list_and_an_empty_list_of_gpus_hides_them_all() {
    let bind = |text| parse(&[(BIND, text)]).map(|it| it.0.bind).ok();
    let some = Binding { nics: false, ..Binding::ALL };
    let expected = [Some(Binding::ALL), Some(Binding::default()), Some(some), None];
    assert_eq!(["", "Off", "cores, memory", "core"].map(bind), expected);
    assert_eq!(parse(&[(VISIBLE_GPUS, "")]).unwrap().0.visible_gpus, Some(vec![String::new()]));
}

#[test]
fn pytorchs_jobs_keep_their_cpu_mask_unless_binding_is_asked_for() {
    let binds_cores = |asked| {
        let vars = [("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "head"), (BIND, asked)];
        parse(&vars).unwrap().0.bind.cores
    };
    assert_eq!(["", "on", "memory"].map(binds_cores), [false, true, false]);
}

#[test]
fn a_callers_timeout_replaces_the_default_but_not_a_shorter_setting() {
    let seconds = |(set, asked)| {
        let mut settings = parse(&[(JOIN_TIMEOUT, set)]).unwrap().0;
        settings.join_within(Duration::from_secs(asked), "the caller");
        settings.join_timeout.as_secs()
    };
    assert_eq!([("", 600), ("", 3), ("9s", 600), ("9s", 3)].map(seconds), [600, 3, 9, 3]);
}

#[test]
fn each_rdma_setting_reaches_its_field() {
    let vars = [
        (RDMA_DEVICE, "mlx5_0, mlx5_1,"),
        (RDMA_PORT, "2"),
        (RDMA_GID_INDEX, "3"),
        (RDMA_PKEY, "0x800A"),
        (RDMA_SERVICE_LEVEL, "5"),
        (RDMA_TRAFFIC_CLASS, "106"),
        (RDMA_MTU, "2KiB"),
        (RDMA_SUBNET, "10.1.0.0/16, fd00::/64"),
        (RDMA_QUEUE_PAIRS, "4"),
    ];
    let expected = Rdma {
        nearest: Vec::new(),
        devices: vec!["mlx5_0".into(), "mlx5_1".into()],
        port: Some(2),
        gid_index: Some(3),
        pkey: Some(0x800a),
        service_level: 5,
        traffic_class: Some(106),
        beside_gpu: None,
        subnets: vec!["10.1.0.0/16".parse().unwrap(), "fd00::/64".parse().unwrap()],
        queue_pairs: Some(4),
        mtu: 2048,
    };
    assert_eq!(parse(&vars).unwrap().0.rdma, expected);
}

#[test]
fn a_wrong_value_names_its_variable() {
    for (name, value, hint) in [
        (PEER_TIMEOUT, "5", "with its unit"),
        (PEER_TIMEOUT, "1ms", "least allowed is 100ms"),
        (ARENA_LIMIT, "lots", "such as"),
        (ARENA_LIMIT, "1MiB", "least allowed is 2 MiB"),
        (MAX_READ, "2GiB", "most allowed is 1 GiB"),
        (TRANSPORT, "ib", "auto, shm, verbs, ofi, tcp, soft-roce"),
        (BIND, "1", "on, off, or some of"),
        (BIND, "none", "on, off, or some of"),
        (BIND, "off,cores", "on, off, or some of"),
        (BIND, ",", "on, off, or some of"),
        (LOG, "trace", "off, info or debug"),
        (LOG, "3", "off, info or debug"),
        (PORTS, "9-8", "as in 50000-50099"),
        (PORTS, "0-8", "from 1 to 65535"),
        (PORTS, "1-65536", "from 1 to 65535"),
        (SIZE, "0", "least allowed is 1"),
        (RANK, "-1", "whole number"),
        (RDMA_DEVICE, "mlx5_0:1", RDMA_PORT),
        (RDMA_SERVICE_LEVEL, "16", "most allowed is 15"),
        (RDMA_MTU, "1500", "1024, 2048"),
        (SOFT_ROCE_FAULTS, "loss=2%", "expected drop, duplicate"),
        (SOFT_ROCE_FAULTS, "drop=0.02", "from 0% to 100%"),
        (SOFT_ROCE_FAULTS, "delay=5ms", "delay takes a share of packets"),
        (SOFT_ROCE_FAULTS, "drop=NaN%", "from 0% to 100%"),
    ] {
        let message = parse(&[(name, value)]).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{name}={value}: ")), "{message}");
        assert!(message.contains(hint), "{message}");
    }
}

#[test]
fn a_half_described_job_names_what_is_missing() {
    let message = parse(&[(RANK, "0"), (SIZE, "2")]).unwrap_err().to_string();
    assert!(message.ends_with("TENSORLANE_ADDR and TENSORLANE_SECRET"), "{message}");
}

#[test]
fn the_secret_is_never_shown() {
    let job = [(RANK, "1"), (SIZE, "2"), (ADDR, "localhost:1"), (SECRET, "hunter2")];
    assert!(!format!("{:?}", parse(&job).unwrap()).contains("hunter2"));
    let (_, warnings) = parse(&[("TENSORLANE_SECRT", "hunter2")]).unwrap();
    let expected =
        "TENSORLANE_SECRT is not a setting and is ignored; the nearest is TENSORLANE_SECRET";
    assert_eq!(warnings, [expected]);
}

#[test]
fn each_fault_reaches_its_field() {
    let text = "drop=50%, Duplicate = 25 %,reorder=12.5%,delay=100%,corrupt=75%,seed=7,";
    let expected =
        Faults { drop: 0.5, duplicate: 0.25, reorder: 0.125, delay: 1.0, corrupt: 0.75, seed: 7 };
    assert_eq!(parse(&[(SOFT_ROCE_FAULTS, text)]).unwrap().0.soft_roce.faults, Some(expected));
}
