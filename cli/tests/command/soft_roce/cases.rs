//! The cases of tests/verbs, which are written in C against rdma-core's headers.

use std::sync::LazyLock;

use super::*;

/// The cases that need flags.
const FLAGS: [(&str, &str); 6] = [
    (
        "every_operation_is_exact_on_a_bad_network",
        "--faults drop=3%,duplicate=3%,reorder=3%,delay=0.5%,corrupt=2%",
    ),
    ("random_faults", "--faults drop=50% --rtr-fail 50%"),
    ("the_second_port_goes_down_and_comes_back", "--ports 2 --port-down 2@3s+1s"),
    ("the_gid_changes", "--change-gid 3s"),
    ("two_transitions_to_rtr_fail_slowly", "--rtr-fail 2 --rtr-delay 50ms"),
    (
        "small_limits_and_no_shared_receive_queue",
        "--no-srq --limit max_qp=2,max_cqe=16,max_msg_sz=1KiB",
    ),
];

/// What `--explain` must say in some of them.
const EXPLAINED: [(&str, &str); 12] = [
    ("remote_keys_ranges_rights_and_domains", "in the peer's request, no region has the key"),
    ("remote_keys_ranges_rights_and_domains", "lie outside the region, which is 2999 bytes"),
    ("remote_keys_ranges_rights_and_domains", "registered without IBV_ACCESS_REMOTE_WRITE"),
    ("local_keys_ranges_rights_and_domains", "is of another protection domain"),
    ("a_queue_pairs_own_access_flags", "not in this queue pair's qp_access_flags"),
    ("a_receiver_that_is_not_ready", "no receive posted, and all 3 RNR retries"),
    ("a_peer_that_never_answers", "not yet in the state RTR"),
    ("more_reads_than_the_peer_serves", "max_dest_rd_atomic, 1"),
    ("queue_depths", "ibv_post_send gives ENOMEM: the queue is full with 4"),
    ("states_and_their_attributes", "from INIT to RTR needs IBV_QP_MIN_RNR_TIMER"),
    ("a_datagram_can_be_answered_from_its_header", "Q_Key"),
    ("datagrams_that_do_not_fit", "40 bytes for the route header"),
];

/// The program that holds them all.
pub fn program() -> &'static Path {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs-cases");
        network::shell(&format!(
            "mkdir -p '{}'; cd '{0}'; cc -shared -x c /dev/null -o libbeside.so
             cc -Wall -Werror '{ROOT}'/tests/verbs/*.c -o cases -libverbs -lrdmacm -Wl,-rpath,'$ORIGIN'",
            folder.display()
        ));
        folder.join("cases")
    });
    &PROGRAM
}

fn case(name: &str, more: &str) -> Command {
    let flags = FLAGS.iter().find(|it| it.0 == name).map_or("", |it| it.1);
    let mut command = on_device(&lone_host(), &format!("{flags} {more}"), r#""$0" "$1""#);
    command.arg(program()).arg(name);
    command
}

#[test]
fn each_case_passes_and_its_broken_rule_is_named() {
    let names = succeeds(&mut Command::new(program()));
    for (name, _) in FLAGS.iter().chain(&EXPLAINED) {
        assert!(names.lines().any(|it| it == *name), "there is no case {name}");
    }
    for name in names.lines() {
        let text = finish(start(&mut case(name, "--explain")), name);
        for (_, words) in EXPLAINED.iter().filter(|it| it.0 == name) {
            assert!(text.contains(words), "{words:?} is not in {text}");
        }
    }
}

#[test]
fn nothing_is_printed_unless_it_is_asked_for() {
    assert_eq!(succeeds(&mut case("remote_keys_ranges_rights_and_domains", "")), "");
    let text =
        finish(start(&mut case("malformed_packets_are_dropped_and_counted", "--counters")), "it");
    assert!(text.lines().count() == 1 && text.contains(" refused=7 "), "{text}");
}

#[test]
fn a_seed_replays_its_faults() {
    let run = |seed| succeeds(&mut case("random_faults", &format!("--seed {seed}")));
    let [first, again, other] = [7, 7, 8].map(run);
    assert!(first == again && first.contains('+') && first.contains('-'), "{first}\n{again}");
    assert!(first.rsplit(' ').zip(other.rsplit(' ')).take(9).filter(|(a, b)| a != b).count() > 1);
}
