use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::thread;

use fastrand::Rng;
use parking_lot::Mutex;

use super::textbook;
use super::wire::{Memory, Value, simulate};
use crate::algorithms::{Blocks, Pattern, Plan, Traffic};
use crate::layout::Layout;

const PATTERNS: [Pattern; 10] = [
    Pattern::AllReduce,
    Pattern::Broadcast,
    Pattern::Reduce,
    Pattern::AllGather,
    Pattern::ReduceScatter,
    Pattern::AllToAll,
    Pattern::Gather,
    Pattern::Scatter,
    Pattern::Scan,
    Pattern::ExclusiveScan,
];

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

/// Members in any order, on hosts of any sizes.
fn random_layout(rng: &mut Rng) -> Layout {
    let size = 1 + rng.usize(..*rng.clone().choice(&[3, 8, 24, 70]).unwrap());
    let most = *rng.choice(&[1, 2, 5, 20]).unwrap();
    let mut members = Vec::from_iter(0..size);
    if rng.bool() {
        rng.shuffle(&mut members);
    }
    let mut hosts = Vec::new();
    while !members.is_empty() {
        hosts.push(Vec::from_iter(members.drain(..rng.usize(1..=most).min(members.len()))));
    }
    let mut layout = Layout::new((0..size).collect(), &hosts);
    layout.has_spare_cores = layout.hosts.len() == 1 && rng.bool();
    layout
}

fn element(member: usize, index: usize) -> Value {
    let sum = ((member as u64) << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    Value { sum, rounding: sum, members: 1 }
}

fn offsets(counts: impl Iterator<Item = usize>) -> Vec<usize> {
    counts.fold(vec![0], |mut offsets, count| {
        offsets.push(offsets[offsets.len() - 1] + count);
        offsets
    })
}

/// In an uneven all-to-all a member knows only its own counts, so they must not decide how blocks are cut.
#[test]
fn members_with_different_counts_cut_blocks_alike() {
    for has_spare_cores in [false, true] {
        let layout = Layout { has_spare_cores, ..Layout::new(vec![0, 1], &[vec![0, 1]]) };
        let cuts = [0, 1 << 10, 1 << 30].map(|len| {
            let blocks = Blocks::Even(len, 2);
            let traffic = Traffic::even(Pattern::AllToAll, 0, 4, len, 2);
            let plan = Plan::new(&layout, 0, Traffic { uneven: Some(blocks), ..traffic });
            (plan.algorithm, plan.piece, plan.strands)
        });
        assert_eq!(cuts, [cuts[0]; 3]);
    }
}

/// One random call, whose results it checks. Gives its algorithm.
fn check_call(seed: u64) -> String {
    let rng = &mut Rng::with_seed(seed);
    let layout = &random_layout(rng);
    let size = layout.size();
    let pattern = PATTERNS[seed as usize % PATTERNS.len()];
    let root = rng.usize(..size);
    // Wide elements reach every algorithm with few values.
    let width = *rng.choice(&[4, 64, 64, 64]).unwrap();
    let has_blocks = pattern.sends_blocks() || pattern.receives_blocks();
    let least = rng.u32(..2) * 8;
    let most = (1 << rng.u32(least..19)) / size / if has_blocks { size.min(4) } else { 1 };
    let is_uneven = has_blocks && rng.bool();
    let block = if rng.u8(..8) == 0 { rng.usize(..4) } else { rng.usize(..=most) };
    let mut counts =
        || offsets((0..size).map(|_| if is_uneven { rng.usize(..=most) } else { block }));
    let is_each_own = is_uneven && pattern == Pattern::AllToAll;
    let shared = counts();
    let sent =
        Vec::from_iter((0..size).map(|_| if is_each_own { counts() } else { shared.clone() }));
    let received =
        Vec::from_iter((0..size).map(|me| offsets(sent.iter().map(|it| it[me + 1] - it[me]))));
    let traffic = |me: usize| Traffic {
        pattern,
        root,
        width,
        len: if has_blocks { sent[me][size] } else { block },
        blocks: Blocks::Offsets(&sent[me]),
        uneven: is_each_own.then_some(Blocks::Offsets(&received[me])),
    };
    let plans = Vec::from_iter((0..size).map(|me| Plan::new(layout, me, traffic(me))));

    let is_in_place = !has_blocks && rng.bool();
    let end_of = |ranges: &mut dyn Iterator<Item = std::ops::Range<usize>>| {
        ranges.map(|it| it.end).max().unwrap_or(0).max(if has_blocks { 0 } else { block })
    };
    let memory = |me: usize| {
        let input_len = end_of(&mut (0..size).map(|to| traffic(me).sent(me, to)));
        let output_len = end_of(&mut (0..size).map(|from| traffic(me).received(from, me)));
        let input = Vec::from_iter((0..input_len).map(|index| element(me, index)));
        match is_in_place {
            true => Memory { input: None, output: input },
            false => Memory { input: Some(input), output: vec![element(size, 0); output_len] },
        }
    };
    let starts = Vec::from_iter((0..size).map(|_| rng.u64(..1 << rng.clone().u32(20..32))));
    let memories = simulate(&plans, &starts, (0..size).map(memory).collect()).memories;

    let what = format!("{pattern:?} by {:?}", plans[0].algorithm);
    for me in 0..size {
        let mut expected = Vec::from_iter(memory(me).output.iter().map(|it| it.sum));
        let sources = (0..size).filter(|&from| !traffic(me).received(from, me).is_empty());
        if pattern.is_reducing() && (pattern != Pattern::Reduce || me == root) {
            expected.fill(0);
        }
        for from in sources {
            for (at, index) in traffic(me).received(from, me).zip(traffic(from).sent(from, me)) {
                let before = if pattern.is_reducing() { expected[at] } else { 0 };
                expected[at] = before.wrapping_add(element(from, index).sum);
            }
        }
        let output = &memories[me].output;
        assert!(output.iter().map(|it| it.sum).eq(expected), "seed {seed}: {what}, member {me}");
        assert!(
            pattern != Pattern::AllReduce || *output == memories[0].output,
            "seed {seed}: bits"
        );
    }
    what
}

#[test]
fn every_algorithm_is_right_on_any_layout_whoever_is_late() {
    let seeds = 10 * setting("SIMULATOR_SEEDS", 200) as u64;
    let seen = BTreeSet::from_iter((0..seeds).map(check_call));
    let wanted = [
        ("AllReduce", &["Opening", "Exchange", "Doubling", "Halving", "Ring"][..]),
        ("ReduceScatter", &["Exchange", "Halving", "Ring"]),
        ("AllGather", &["Exchange", "Halving", "Ring"]),
        ("Broadcast", &["Exchange", "Tree"]),
        ("Reduce", &["Exchange", "Tree"]),
        ("Scan", &["Exchange", "Doubling", "Chain"]),
        ("ExclusiveScan", &["Exchange", "Doubling", "Chain"]),
        ("Gather", &["Exchange", "Binomial", "Pairwise"]),
        ("Scatter", &["Exchange", "Binomial", "Pairwise"]),
        ("AllToAll", &["Exchange", "Bruck", "Pairwise"]),
    ];
    for (pattern, algorithms) in wanted {
        for algorithm in algorithms {
            assert!(seen.contains(&format!("{pattern} by {algorithm}")), "{pattern} {algorithm}");
        }
    }
}

/// A call to time. Its length is in elements of 4 bytes.
#[derive(Clone, Copy)]
struct Case {
    pattern: Pattern,
    size: usize,
    per_host: usize,
    len: usize,
}

/// Groups of up to `most` members, at every `step`th power of two from 8 B to 1 GiB.
fn cases(most: usize, step: usize) -> Vec<Case> {
    let sizes = [2, 3, 8, 16, 24, 64, 200, 512, 4096].into_iter().filter(|&size| size <= most);
    let shapes = sizes.flat_map(|size| [(size, 1), (size, 8)]);
    let mut cases = Vec::new();
    for (size, per_host) in shapes.filter(|(size, per_host)| size % per_host == 0) {
        for &pattern in &PATTERNS[..9] {
            let has_blocks = pattern.sends_blocks() || pattern.receives_blocks();
            let lens = (3..=30).step_by(step).map(|power| (1 << power) / 4usize);
            let lens = lens.map(|len| if has_blocks { len.next_multiple_of(size) } else { len });
            let lens = BTreeSet::from_iter(lens);
            cases.extend(lens.into_iter().map(|len| Case { pattern, size, per_host, len }));
        }
    }
    cases
}

/// Gives a case's row of the table, and says what is wrong with it, if anything.
fn time_case(Case { pattern, size, per_host, len }: Case) -> (String, Option<String>) {
    let members = Vec::from_iter(0..size);
    let hosts = Vec::from_iter(members.chunks(per_host).map(<[usize]>::to_vec));
    let layout = &Layout::new(members, &hosts);
    let traffic = Traffic::even(pattern, 0, 4, len, size);
    let plans = Vec::from_iter((0..size).map(|me| Plan::new(layout, me, traffic)));
    let outcome = simulate(&plans, &vec![0; size], Vec::new());
    let best = textbook::best(pattern, hosts.len(), per_host, 4.0 * len as f64);
    let ratio = outcome.time as f64 / best;
    let algorithm = plans[0].algorithm;
    let row = format!("{pattern:?},{size},{per_host},{},{algorithm:?},{ratio:.3}", 4 * len);
    println!("{row}");
    // A piece that goes to several readers is counted for each.
    let is_bounded = outcome.most_on_offer <= (per_host.max(2) * 8) << 20;
    let miss = (ratio > 1.3 || !is_bounded)
        .then(|| format!("{row}, with {} on offer", outcome.most_on_offer));
    (row, miss)
}

/// `SCHEDULES_RANKS` is the largest group, and `SCHEDULES_OUT` a file for every ratio.
#[test]
fn every_schedule_is_near_the_best_textbook_time_with_bounded_scratch() {
    let cases = cases(setting("SCHEDULES_RANKS", 64), setting("SCHEDULES_STEP", 3));
    let outcomes = Vec::from_iter(cases.iter().map(|_| OnceLock::new()));
    let queue = Mutex::new(cases.into_iter().zip(&outcomes));
    let take = || queue.lock().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some((case, outcome)) = take() {
                    outcome.set(time_case(case)).unwrap();
                }
            });
        }
    });
    let (rows, misses): (Vec<_>, Vec<_>) =
        outcomes.into_iter().filter_map(OnceLock::into_inner).unzip();
    if let Some(path) = std::env::var_os("SCHEDULES_OUT") {
        let table = format!("pattern,ranks,per_host,bytes,algorithm,ratio\n{}\n", rows.join("\n"));
        std::fs::write(path, table).unwrap();
    }
    let misses = Vec::from_iter(misses.into_iter().flatten());
    assert!(misses.is_empty(), "\n{}", misses.join("\n"));
}
