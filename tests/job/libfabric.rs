//! What is particular to `ofi`. The rest of the suite runs over it too.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use crate::harness::*;

/// Where libfabric's `tcp` provider is told to listen, so that a rule can spare the heartbeats.
const PORTS: [u16; 2] = [9000, 9099];

fn version_2() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/libfabric/lib")
}

/// Skips the test unless it may make networks, and both versions of libfabric are installed.
fn can_run() -> bool {
    let is_installed = version_2().exists() && Path::new("/usr/include/rdma/fabric.h").exists();
    if !is_installed {
        skip("it needs two versions of libfabric; run scripts/setup.sh libfabric");
    }
    is_installed && is_isolated()
}

/// The folder of the stand-in of `tests/ofi`. Only the conductor may ask for it.
fn stand_in() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ofi-check");
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/ofi/build.sh");
        assert!(Command::new(script).arg(&folder).status().unwrap().success());
        folder
    });
    &FOLDER
}

fn by_name(size: usize) -> Job {
    Job::of(size).over(Transport::Ofi).with("FI_PROVIDER", "tcp")
}

fn on_known_ports(job: Job) -> Job {
    job.with("FI_TCP_PORT_LOW_RANGE", PORTS[0]).with("FI_TCP_PORT_HIGH_RANGE", PORTS[1])
}

/// nftables rules that apply `verdict` to libfabric's packets, and to no others.
fn to_libfabric(verdict: &str) -> String {
    let [low, high] = PORTS;
    format!("tcp dport {low}-{high} {verdict}; tcp sport {low}-{high} {verdict}")
}

/// Gives each of these hosts four NICs of the provider `pose`, in sysfs and in the stand-in.
fn with_nics(job: Job, hosts: &[&Host], pose: &str) -> Job {
    let make = match pose {
        "cxi" => "mkdir -p cxi/cxi$n",
        _ => {
            "mkdir -p infiniband/efa_$n/device; ln -s /drivers/efa infiniband/efa_$n/device/driver"
        }
    };
    let script = format!(
        r#"mount -t tmpfs class /sys/class; (cd /sys/class; for n in 0 1 2 3; do {make}; done); exec "$@""#
    );
    let job = (0..hosts.len()).fold(job.on(hosts), |job, rank| {
        job.wrap(rank, &["unshare", "--mount", "sh", "-ec", &script, "sh"])
    });
    job.with("LD_LIBRARY_PATH", format!("{}:{}", stand_in().display(), version_2().display()))
        .with("OFI_CHECK_POSE", pose)
        .with("OFI_CHECK_INTERFACE", "eth0")
}

fn hosts<const N: usize>() -> (Network, [Host; N]) {
    let mut network = Network::new();
    let hosts = [(); N].map(|()| network.host(9000));
    (network, hosts)
}

#[test]
fn the_stand_in_reorders_messages_and_catches_each_mistake() {
    if !can_run() {
        return;
    }
    let run = |pose: &str, mistake: &str| {
        let mut misuse = Command::new("prlimit");
        misuse.arg("--core=0").arg(stand_in().join("misuse")).arg(mistake);
        misuse.env("OFI_CHECK_POSE", pose).output().unwrap()
    };
    for pose in ["cxi", "efa"] {
        let output = run(pose, "none");
        let text = String::from_utf8_lossy(&output.stdout);
        let order = Vec::from_iter(text.split_whitespace().map(|it| it.parse::<u8>().unwrap()));
        assert!(output.status.success() && order.len() == 16 && !order.is_sorted(), "{output:?}");
    }
    let mistakes = [
        ("cxi", "modes", "No data available"),
        ("cxi", "automatic", "No data available"),
        ("cxi", "read-after-write", "No data available"),
        ("cxi", "long-key", "longer than mr_key_size"),
        ("cxi", "unbound", "bound before it is enabled"),
        ("cxi", "disabled", "before its region was enabled"),
        ("cxi", "address", "Error available"),
        ("cxi", "inject", "longer than inject_size"),
        ("cxi", "reuse", "buffer was changed"),
        ("cxi", "overflow", "could overflow"),
        ("cxi", "late-close", "closed before the regions"),
        ("cxi", "reading", "destination mapped"),
        ("efa", "no-events", "no event queue"),
        ("efa", "direct", "only one packet"),
        ("efa", "descriptor", "needs a descriptor"),
        ("efa", "access", "not registered for this use"),
        ("efa", "range", "outside its region"),
        ("efa", "prefix", "needs room"),
        ("efa", "no-context", "needs a context"),
        ("efa", "one-context", "context was reused"),
        ("efa", "touch-context", "context was changed"),
        ("efa", "early-close", "in flight names it"),
        ("efa", "wait", "with a wait object"),
        ("efa", "late-close", "closed before its objects"),
    ];
    for (pose, mistake, words) in mistakes {
        let output = run(pose, mistake);
        let is_named = String::from_utf8_lossy(&output.stderr).contains(words);
        assert!(!output.status.success() && is_named, "{pose}, {mistake}: {output:?}");
    }
}

#[test]
fn auto_does_not_load_libfabric_on_hosts_with_no_nic_for_it() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| {
        let world = World::join()?;
        assert_eq!(world.route(1 - world.rank())?.transport, Transport::Tcp);
        assert!(!fs::read_to_string("/proc/self/maps")?.contains("libfabric"));
        world.close()
    });
    let (_network, [a, b]) = hosts();
    job.on(&[&a, &b]).spawn_all().finish();
}

#[test]
fn auto_takes_a_slingshot_or_efa_nic_and_keeps_to_one_that_is_named() {
    if !can_run() {
        return;
    }
    let job = || {
        Job::of(2).define(|| {
            let world = World::join()?;
            let route = world.route(1 - world.rank())?;
            assert!(route.transport == Transport::Ofi && route.fallback.is_none(), "{route:?}");
            say(route.reason);
            exchange(&world, &[0, 8, 3000, 8192, 100_000, 3 * MIB + 1]);
            world.close()
        })
    };
    let cases = [("cxi", None, "cxi on cxi"), ("efa", None, "efa on efa_")];
    let named = [("cxi", Some("cxi3"), "cxi on cxi3"), ("efa", Some("efa_2"), "efa on efa_2")];
    for (pose, device, words) in cases.into_iter().chain(named) {
        let job = job();
        let (_network, [a, b]) = hosts();
        let mut job = with_nics(job, &[&a, &b], pose);
        device.inspect(|it| job.set("TENSORLANE_RDMA_DEVICE", it));
        let job = job.spawn_all();
        (0..2).for_each(|rank| job.expect(rank, words));
        job.finish();
    }
}

/// Debian's build links a library that takes over SIGINT, SIGTERM and the signals of crashes.
#[test]
fn loading_libfabric_leaves_the_programs_signals_alone() {
    if !can_run() {
        return;
    }
    let job = by_name(2).define(|| {
        let caught = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let mask = status.split_once("SigCgt:").unwrap().1.split_whitespace().next().unwrap();
            u64::from_str_radix(mask, 16).unwrap() as u32
        };
        let before = caught();
        let world = World::join()?;
        exchange(&world, &[8, MIB]);
        assert_eq!(caught(), before);
        world.close()
    });
    job.spawn_all().finish();
}

#[test]
fn a_tensor_of_8_kib_needs_no_read_and_a_larger_one_does() {
    if !can_run() {
        return;
    }
    by_name(2).run(|world| {
        let reads = |len| {
            let before = world.counters()["ofi.reads"];
            exchange(&world, &[len]);
            world.counters()["ofi.reads"] - before
        };
        // The first offer from a chunk waits for the chunk to be exposed, and then goes bare.
        exchange(&world, &[8 << 10]);
        assert_eq!([8, 8 << 10, (64 << 10) + 1, 3 * MIB].map(reads), [0, 0, 1, 3]);
        world.close()
    });
}

/// Exchanges numbered tensors with `peer`, until the lower rank finds that `is_over` and a while more.
fn converse(world: &World, peer: usize, is_over: impl Fn() -> bool) -> Result<()> {
    let mut rounds_left = 3;
    for round in 0.. {
        let lens = [8, 5000, 200_000, 6 * MIB];
        let seeds = || (4 * round..).zip(lens);
        seeds().try_for_each(|(seed, len)| world.send(peer, "x", pattern(world, seed, len)))?;
        seeds().try_for_each(|(seed, len)| {
            world.recv(peer, "x").map(|it| assert_pattern(&it, seed, len))
        })?;
        if round == 0 {
            say("flowing");
        }
        if world.rank() < peer {
            rounds_left -= i32::from(is_over());
            world.send(peer, "more", Tensor::scalar(rounds_left > 0))?;
        } else if world.recv(peer, "more")? == Tensor::scalar(false) {
            rounds_left = 0;
        }
        if rounds_left == 0 {
            break;
        }
    }
    Ok(())
}

/// A wire breaks only while an answer is awaited, and a fault may strike when a conversation awaits none.
fn keep_asking(world: &World, peer: usize, is_over: impl Fn() -> bool) {
    const EVERY: Duration = Duration::from_millis(200);
    while !is_over() {
        assert!(world.with_timeout(EVERY).fetch(peer, "nothing").is_err());
        thread::sleep(EVERY);
    }
}

/// Rank 0 converses with ranks 1 and 2 until it is resumed. Rank 1 is to be struck by a fault, for
/// which it and rank 0 must replace their endpoints, and rank 2 must not.
fn three_conversing() -> Job {
    let job = on_known_ports(by_name(3)).with_peer_timeout(Duration::from_secs(10));
    job.alone().define(|| {
        let world = World::join()?;
        if world.rank() == 0 {
            thread::scope(|scope| {
                let waiter = scope.spawn(|| std::io::stdin().read_line(&mut String::new()));
                let is_over = || waiter.is_finished();
                thread::scope(|scope| {
                    scope.spawn(|| keep_asking(&world, 1, is_over));
                    let bystander = scope.spawn(|| converse(&world, 2, is_over));
                    converse(&world, 1, is_over).and(bystander.join().unwrap())
                })
            })?;
        } else {
            converse(&world, 0, || false)?;
        }
        let counted = ["reconnections", "ofi.replacements"].map(|it| world.counters()[it] > 0);
        assert_eq!(counted, [world.rank() != 2; 2], "{:?}", world.counters());
        world.barrier()?;
        world.close()
    })
}

/// Does `fault` to rank 1, on each version of libfabric.
fn survives(fault: impl Fn(&Job, &Network, &Host)) {
    if !can_run() {
        return;
    }
    for library_path in [PathBuf::new(), version_2()] {
        let job = three_conversing().with("LD_LIBRARY_PATH", library_path.display());
        let (network, all) = hosts::<3>();
        let mut job = job.on(&all.each_ref()).spawn_all();
        [0, 0, 1, 2].into_iter().for_each(|rank| job.expect(rank, "flowing"));
        fault(&job, &network, &all[1]);
        job.resume(0);
        job.finish();
    }
}

/// A socket that was kept would next try after about 13 s, which is past the peer timeout.
#[test]
fn an_outage_that_outlasts_tcps_back_off_is_survived_and_disturbs_no_other_pair() {
    survives(|_, network, host| {
        let ip = host.address(0);
        network.filter(&format!("ip saddr {ip} drop; ip daddr {ip} drop"));
        thread::sleep(Duration::from_secs(7));
        network.filter("counter");
    });
}

#[test]
fn a_reset_of_libfabrics_sockets_is_survived_and_disturbs_no_other_pair() {
    survives(|_, _, host| {
        let rules = to_libfabric("counter reject with tcp reset");
        host.shell(&format!(
            "nft 'table inet resets {{ chain input {{ type filter hook input priority 0; {rules}; }}; }}'
             until nft list ruleset | grep -q 'packets [1-9]'; do sleep 0.01; done
             sleep 0.5; nft flush ruleset"
        ));
    });
}

#[test]
fn a_rank_that_is_stopped_past_the_link_timeout_is_no_error() {
    survives(|job, _, _| {
        job.signal(1, Signal::STOP);
        thread::sleep(Duration::from_secs(3));
        job.signal(1, Signal::CONT);
    });
}

#[test]
fn under_auto_a_pair_goes_on_over_tcp_while_the_fabric_is_down_and_then_returns() {
    if !can_run() {
        return;
    }
    let job =
        on_known_ports(Job::of(2)).with("TENSORLANE_LINK_TIMEOUT", "1s").alone().define(|| {
            let world = World::join()?;
            let peer = 1 - world.rank();
            for wanted in [Transport::Ofi, Transport::Tcp, Transport::Ofi] {
                converse(&world, peer, || {
                    world.route(peer).is_ok_and(|it| it.transport == wanted)
                })?;
                say("arrived");
            }
            world.close()
        });
    let (network, [a, b]) = hosts();
    let job = with_nics(job, &[&a, &b], "cxi").spawn_all();
    for rules in [&to_libfabric("drop"), "counter", "counter"] {
        (0..2).for_each(|rank| {
            ["flowing", "arrived"].into_iter().for_each(|it| job.expect(rank, it))
        });
        network.filter(rules);
    }
    job.finish();
}

#[test]
fn an_endpoint_that_refuses_to_close_is_an_error_and_its_memory_is_never_reused() {
    closing_is_stuck("refuse", "fi_close failed");
}

#[test]
fn an_endpoint_that_never_closes_is_an_error_and_its_memory_is_never_reused() {
    closing_is_stuck("block", "rank 1");
}

fn closing_is_stuck(how: &str, words: &'static str) {
    if !can_run() {
        return;
    }
    let job = Job::of(2).with("OFI_CHECK_STUCK", how).with("TENSORLANE_LINK_TIMEOUT", "500ms");
    let job = job.with_peer_timeout(Duration::from_secs(4)).define(move || {
        let world = World::join()?;
        if world.rank() == 1 {
            world.publish("x", pattern(&world, 0, 8 * MIB))?;
            signal(&world, 0);
            pause();
            return Ok(());
        }
        await_signal(&world, 1);
        let published = world.open(1, "x")?;
        pause();
        let error = published.read().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert!(world.memory_usage().in_use >= 8 * MIB);
        Ok(())
    });
    let (_network, [a, b]) = hosts();
    let mut job = with_nics(job, &[&a, &b], "efa").spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    job.signal(1, Signal::STOP);
    job.resume(0);
    job.expect(0, "finished");
}
