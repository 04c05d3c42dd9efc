//! Watches, dumps, the check for NaNs, traces and logs.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

/// A folder with a model, in which `near` is -log([1, -1, 0]) by way of rank 1.
struct Scene(TempDir);

/// Rank 1's node.
const FAR: &str = "../far\"\u{1b}";

impl Scene {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let far = r#"../far\"\033"#;
        let float = "attr { key: 'T' value { type: DT_FLOAT } }";
        let model = format!(
            "node {{ name: 'x' op: 'Const' device: '/task:0' attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }}
                attr {{ key: 'value' value {{ tensor {{
                    dtype: DT_FLOAT tensor_shape {{ dim {{ size: 3 }} }} float_val: [1, -1, 0] }} }} }} }}
            node {{ name: '{far}' op: 'Log' input: 'x' device: '/task:1' {float} }}
            node {{ name: 'near' op: 'Neg' input: '{far}' device: '/task:0' {float} }}"
        );
        fs::write(folder.path().join("model.pbtxt"), model).unwrap();
        Self(folder)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = tensorlane(words.split_whitespace());
        command.current_dir(&self.0);
        command
    }

    fn run(&self, flags: &str) -> Command {
        self.command(&format!("run model.pbtxt --fetch near {flags}"))
    }
}

#[test]
fn watched_tensors_are_dumped_listed_and_printed() {
    let scene = Scene::new();
    succeeds(&mut scene.run(
        "--watch .*far.* --watch near:0 --dump a/b --steps 2 --debug-op identity,numeric-summary",
    ));
    let listed = json(&mut scene.command("dumps a/b"));
    let brief = |it: &Value| json!([it["node"], it["debug_op"], it["nans"], it["infinities"]]);
    let step = [FAR, "near"]
        .map(|node| ["DebugIdentity", "DebugNumericSummary"].map(|op| json!([node, op, 1, 1])));
    assert_eq!(
        Vec::from_iter(listed.as_array().unwrap().iter().map(brief)),
        [step.concat(), step.concat()].concat()
    );
    assert_eq!(listed[0]["device"], "/job:worker/replica:0/task:1/device:CPU:0");
    assert_eq!(json(&mut scene.command("dumps a near"))[0]["values"], json!([-0.0, "NaN", "inf"]));
    let table = succeeds(&mut scene.command("dumps a/b"));
    let printed = succeeds(&mut scene.command("dumps a/b .*"));
    assert!(
        table.lines().count() == 9 && table.contains("float32[3]") && printed.contains("variance")
    );
    assert!(!table.contains('\u{1b}') && !printed.contains('\u{1b}'));

    let damaged = listed[0]["file"].as_str().unwrap();
    fs::write(damaged, &fs::read(damaged).unwrap()[..40]).unwrap();
    let (status, stdout, stderr) = outcome(&mut scene.command("dumps a/b"));
    assert!(status == 1 && stdout.lines().count() == 8 && stderr.contains("cut short"), "{stderr}");
    fails(&mut scene.command("dumps a/b nea*"), &["'nea*' matches no dump", "regular expression"]);
    fails(&mut scene.command("dumps nowhere"), &["nowhere"]);
    fails(&mut scene.run("--watch nea --dump c"), &["'nea' matches no tensor"]);
    fails(&mut scene.run("--dump model.pbtxt"), &["dumping into model.pbtxt"]);
    fails(
        scene.run("--dump c --steps 9").env("TENSORLANE_DUMP_LIMIT", "64KiB"),
        &["TENSORLANE_DUMP_LIMIT"],
    );
}

#[test]
fn the_check_stops_at_the_first_nan_which_is_still_dumped() {
    let scene = Scene::new();
    fails(
        &mut scene.run("--check-numerics --dump all"),
        &["far", "(Log) on rank 1", "1 NaN and 1 infinite"],
    );
    let listed = json(&mut scene.command("dumps all"));
    assert_eq!(Vec::from_iter(listed.as_array().unwrap().iter().map(|it| &it["node"])), ["x", FAR]);
    succeeds(&mut scene.command("run model.pbtxt --fetch x --check-numerics"));
}

#[test]
fn a_trace_has_every_rank_and_an_arrow_for_each_transfer() {
    let scene = Scene::new();
    succeeds(&mut scene.run("--trace trace.json --steps 3 --transport tcp"));
    let trace: Value =
        serde_json::from_slice(&fs::read(scene.0.path().join("trace.json")).unwrap()).unwrap();
    let of = |phase| {
        Vec::from_iter(
            trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == phase),
        )
    };
    let slices = of("X");
    let number = |it: &Value, key| it[key].as_f64().unwrap();
    let nodes =
        slices.iter().filter(|it| it["cat"] == "node").map(|it| json!([it["name"], it["pid"]]));
    assert_eq!(Value::from_iter(nodes.take(3)), json!([["x", 0], [FAR, 1], ["near", 0]]));
    assert_eq!((of("s").len(), of("f").len()), (2, 2));
    for (from, to) in of("s").into_iter().zip(of("f")) {
        assert!(
            from["id"] == to["id"]
                && from["pid"] != to["pid"]
                && number(from, "ts") < number(to, "ts")
        );
        for end in [from, to] {
            let holds = |it: &&&Value| {
                let since = number(end, "ts") - number(it, "ts");
                it["pid"] == end["pid"]
                    && it["tid"] == end["tid"]
                    && (0.0..number(it, "dur")).contains(&since)
            };
            let about = &slices.iter().find(holds).unwrap()["args"];
            assert!(
                about["bytes"] == 12
                    && about["transport"] == "tcp"
                    && number(about, "waited_us") > 0.0
            );
        }
    }
    fails(&mut scene.run("--trace nowhere/trace.json"), &["cannot write nowhere/trace.json"]);
}

#[test]
fn the_log_says_what_each_rank_did() {
    let (status, _, log) = outcome(Scene::new().run("").env("TENSORLANE_LOG", "info"));
    let has = |words: [&str; 2]| log.lines().any(|line| words.iter().all(|it| line.contains(it)));
    assert!(
        status == 0
            && has(["rank 1 ", "connected peer=0 transport=shm"])
            && has(["rank 0 ", "planned"]),
        "{log}"
    );
    fails(Scene::new().run("").env("TENSORLANE_LOG", "loud"), &["TENSORLANE_LOG=loud", "debug"]);
}
