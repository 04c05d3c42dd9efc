//! Fuzzes the target `FUZZ_TARGET`, after putting its seeds in `FUZZ_CORPUS`. With no target, it
//! lists them.
#![cfg_attr(feature = "libfuzzer", no_main)]

use std::sync::LazyLock;
use std::{env, fs, process};

use tensorlane_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|it| println!("{}", it.name));
        process::exit(0);
    };
    let target = TARGETS.iter().find(|it| it.name == name).expect("there is no such target");
    let corpus = env::var("FUZZ_CORPUS").unwrap();
    for (number, seed) in (target.seeds)().into_iter().enumerate() {
        fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
    }
    target
});

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |bytes: &[u8]| {
    (TARGET.check)(bytes);
});

#[cfg(not(feature = "libfuzzer"))]
fn main() {
    LazyLock::force(&TARGET);
}
