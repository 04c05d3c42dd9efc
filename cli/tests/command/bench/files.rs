//! Baselines, CSV, plots and reports, from stored rows whose times are known.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;

const MARKUP: &str = "=cmd|<script>alert(1)</script>&\"\u{1b}[2J";

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn bench(&self, words: &str) -> Command {
        let mut command = bench(words);
        command.current_dir(self.0.path());
        command
    }
}

/// A run of `latency` at 8 and 16 bytes.
fn run(median_us: f64, spread: f64) -> String {
    let row = |bytes| {
        json!({
            "bench": "latency", "transport": "shm", "device": "cpu", "mode": "copy", "ranks": 2,
            "bytes": bytes, "median_us": median_us, "spread": spread,
        })
    };
    json!([row(8), row(16)]).to_string()
}

#[test]
fn a_regression_is_what_the_tolerance_and_both_spreads_do_not_cover() {
    let folder = Folder::new();
    for (earlier_spread, median, spread, flags, is_regression) in [
        (0.02, 13.3, 0.02, "", true),
        (0.02, 12.0, 0.02, "", false),
        (0.02, 5.0, 0.02, "", false),
        (0.3, 13.3, 0.02, "", false),
        (0.02, 13.3, 0.3, "", false),
        (0.02, 11.0, 0.02, "--tolerance 5%", true),
        (0.3, 15.0, 9.0, "", true),
    ] {
        folder.write("old.json", run(10.0, earlier_spread));
        folder.write("new.json", run(median, spread));
        let (status, stdout, stderr) =
            outcome(&mut folder.bench(&format!("show new.json --baseline old.json {flags}")));
        assert_eq!(status, i32::from(is_regression), "{stdout}");
        assert_eq!(
            stdout.contains("regression: latency on shm, mode copy at 16 B takes"),
            is_regression
        );
        assert_eq!(stderr.contains("2 rows are slower than in the baseline"), is_regression);
    }
}

#[test]
fn a_row_is_held_to_the_slowest_of_several_runs_and_only_to_its_own_pair() {
    let folder = Folder::new();
    let of_pair = |median, pair: &str| {
        run(median, 0.0).replace("\"ranks\"", &format!("\"pairs\":[{pair}],\"ranks\""))
    };
    let across = of_pair(10.0, "[0,2]").replace("\"bytes\":16", "\"bytes\":4");
    folder.write(
        "old.json",
        [across.replace("10.0", "20.0"), across, of_pair(1.0, "[0,1]")].concat(),
    );
    for (pair, expected) in [("[0,2]", json!([1.0, null])), ("[1,3]", json!([1.0, 20.0]))] {
        folder.write("new.json", of_pair(20.0, pair));
        let (_, text, _) = outcome(&mut folder.bench("show new.json --baseline old.json --json"));
        let rows: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(json!([rows[0]["baseline_ratio"], rows[1]["baseline_ratio"]]), expected);
    }
}

#[test]
fn the_file_of_a_failed_run_does_not_read_as_a_pass() {
    let folder = Folder::new();
    // If another rank failed first, the launcher could end rank 0 before it had closed the array.
    let script = "[ $TENSORLANE_RANK = 1 ] || export TENSORLANE_ARENA_LIMIT=2MiB
                  exec \"$0\" bench latency --sizes 8,4M --samples 1 --json";
    let program = env!("CARGO_BIN_EXE_tensorlane");
    let (status, text, _) =
        outcome(&mut tensorlane(["launch", "-n", "2", "--", "sh", "-c", script, program]));
    folder.write("run.json", text);
    let (again, shown, _) = outcome(&mut folder.bench("show run.json"));
    assert!(
        [status, again] == [1, 1] && shown.contains(" 8 B ") && shown.contains("failed: "),
        "{shown}"
    );
}

#[test]
fn a_baseline_may_have_only_the_first_releases_fields_however_it_was_saved() {
    let folder = Folder::new();
    let stored =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/bench_first_release.json");
    let text = fs::read_to_string(stored).unwrap();
    let labelled = String::from_iter(text.lines().map(|line| format!("[0] {line}\n")));
    let utf16 = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for contents in
        [text.repeat(2).into_bytes(), text.into(), labelled.into(), utf16, windows.into()]
    {
        folder.write("old.json", contents);
        let words = "allreduce --sizes 8,16 --samples 3 --baseline old.json --tolerance 1e9%";
        let rows = json(&mut folder.bench(words));
        assert!(rows[0]["regressed"] == false && rows[1]["regressed"].is_null(), "{rows}");
    }
}

#[test]
fn a_bad_baseline_or_output_gets_one_line_before_anything_runs() {
    let folder = Folder::new();
    let good = run(1.0, 0.0);
    for (contents, message) in [
        ("", "it is empty"),
        ("[]", "it has no rows"),
        (&good[..good.len() - 1], "it ends early"),
        ("bench,transport\nlatency,shm\n", "it is not what `tensorlane bench --json` prints"),
        ("{\"ranks\": []}", "it is not what `tensorlane bench --json` prints"),
        ("[1, 2]", "a row lacks a name in `bench`"),
        (&"[".repeat(100_000), "recursion limit"),
        (&good.replace("\"median_us\":1.0", "\"median_us\":0"), "`median_us` is not above 0"),
        (&good.replace("median_us", "time"), "missing field `median_us`"),
        (
            &good.replace("latency", "get"),
            "has no row like latency, mode copy at 8 B; its first is get",
        ),
    ] {
        folder.write("old.json", contents);
        fails(&mut folder.bench("latency --baseline old.json"), &["\"old.json\"", message]);
    }
    for words in ["latency --sizes 8:1T", "links --sizes 1T", "get --sizes 1G --window 60000"] {
        fails(&mut bench(words), &["--sizes: the largest needs at least"]);
    }
    fails(&mut folder.bench("links --baseline old.json"), &["has no links"]);
    fails(&mut folder.bench("latency --baseline absent.json"), &["absent.json", "No such file"]);
    fails(&mut folder.bench("latency --baseline ."), &["Is a directory"]);
    fails(&mut folder.bench("accept --report absent/page.html"), &["there is no folder"]);
}

#[test]
fn csv_has_the_figures_of_json() {
    let folder = Folder::new();
    let words = "alltoall --sizes 8,1K --samples 5";
    let rows = json(&mut bench(words));
    folder.write("run.json", rows.to_string());
    let live = succeeds(bench(words).arg("--csv"));
    assert!(live.starts_with("bench,transport,bytes,") && live.lines().count() == 3, "{live}");
    let text = succeeds(&mut folder.bench("show run.json --csv"));
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let read = Vec::from_iter(
        reader.deserialize::<std::collections::HashMap<String, String>>().map(Result::unwrap),
    );
    for name in ["bytes", "median_us", "p999_us", "bus_gb_per_s"] {
        let ratio = read[1][name].parse::<f64>().unwrap() / rows[1][name].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-12, "{name}");
    }
}

#[test]
fn a_plot_overlays_runs() {
    let folder = Folder::new();
    folder.write("monday.json", run(1e6, 0.0));
    folder.write("tuesday.json", run(2.0, 0.0));
    succeeds(&mut folder.bench("latency --sizes 8,16 --samples 3 --baseline monday.json --overlay tuesday.json --plot a.svg"));
    succeeds(&mut folder.bench("show monday.json tuesday.json --plot b.svg"));
    for (file, runs) in [
        ("a.svg", &["this run", "monday.json", "tuesday.json"][..]),
        ("b.svg", &["monday.json", "tuesday.json"]),
    ] {
        let svg = folder.read(file);
        assert!(runs.iter().all(|it| svg.contains(&format!("{it}: latency on shm"))), "{svg}");
        assert_eq!(svg.matches("<circle").count(), 2 * runs.len());
    }
}

#[test]
fn others_text_stays_text_and_no_figure_causes_a_panic() {
    let folder = Folder::new();
    let (_, links, _) = outcome(&mut bench("links -n 3 --time 1ms --json"));
    let mut all: Vec<Value> = serde_json::from_str(&links).unwrap();
    all.extend(rows("bandwidth --sizes 0,8,16 --samples 1"));
    for (row, figure) in all.iter_mut().zip([1e308, 1e-308, 1.0].into_iter().cycle()) {
        for name in ["reader_host", "owner_device", "why", "cause", "transport", "mode", "version"]
        {
            row[name] = MARKUP.into();
        }
        for name in ["gb_per_s", "median_us", "latency_us", "p999_us"] {
            row[name] = figure.into();
        }
        row["hosts"] = json!([MARKUP]);
        row["slow"] = true.into();
    }
    folder.write("run.json", json!(all).to_string());
    let (status, text, said) =
        outcome(&mut folder.bench("show run.json --report a.html --plot a.svg"));
    let (_, csv, _) = outcome(&mut folder.bench("show run.json --csv"));
    assert_eq!((status, &*said), (1, "tensorlane: 6 of 6 links are slow\n"));
    for page in [folder.read("a.html"), folder.read("a.svg")] {
        assert!(
            page.contains("&lt;script&gt;")
                && !page.contains("<script")
                && !page.contains('\u{1b}')
        );
    }
    assert!(text.contains("<script>") && !text.contains('\u{1b}') && !csv.contains('\u{1b}'));
    for record in csv::Reader::from_reader(csv.as_bytes()).records().map(Result::unwrap) {
        assert!(record[1].starts_with("'=cmd") && record.iter().all(|it| !it.starts_with('=')));
    }
}
