//! Files that an earlier release wrote, by way of `scripts/tensorflow/record_stored.py`. Every release
//! must open them, so they are never written again.

use tensorlane_debugger::dumps;
use tensorlane_formats::checkpoint::{FileSystem, Reader};
use tensorlane_tensor::{Complex, Element, bf16, f16};

use super::*;

fn version_1(name: &str) -> PathBuf {
    data("stored/v1").join(name)
}

fn count<T: Element>(convert: impl Fn(u8) -> T) -> Tensor {
    Tensor::from_slice([2, 3], &[0, 1, 2, 3, 4, 5].map(convert)).unwrap()
}

fn strings() -> Tensor {
    Tensor::from_strings([3], &[&b""[..], b"one", b"\0\xff"]).unwrap()
}

/// A tensor of each dtype, under that dtype's name, with a scalar and an empty one. In order of name.
fn of_every_dtype() -> Vec<(String, Tensor)> {
    let numbers = [
        count(|it| it != 0),
        count(|it| it as i8),
        count(i16::from),
        count(i32::from),
        count(i64::from),
        count(u8::from),
        count(u16::from),
        count(u32::from),
        count(u64::from),
        count(f16::from),
        count(bf16::from),
        count(f32::from),
        count(f64::from),
        count(|it| Complex::new(f32::from(it), 0.0)),
        count(|it| Complex::new(f64::from(it), 0.0)),
        strings(),
    ];
    let mut all = Vec::from(numbers.map(|it| (it.dtype().name().to_owned(), it)));
    all.push(("scalar".into(), Tensor::scalar(7i64)));
    all.push(("empty".into(), Tensor::from_slice::<f32>([0, 4], &[]).unwrap()));
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

fn restore_all(prefix: &Path) -> Vec<(String, Tensor)> {
    let reader = Reader::open(&FileSystem, prefix).unwrap();
    // The key of a slice starts with a zero.
    let names = reader.keys().filter(|key| key[0] != 0);
    let read =
        |name| (String::from_utf8_lossy(name).into(), reader.read(name, None, &Heap).unwrap());
    names.map(read).collect()
}

#[test]
fn checkpoints_of_version_1_open_whole() {
    let grid = Tensor::from_slice([4, 3], &Vec::from_iter(0..12)).unwrap();
    assert_eq!(restore_all(&version_1("plain")), of_every_dtype());
    assert_eq!(restore_all(&version_1("sliced")), [("grid".into(), grid.clone())]);
    assert_eq!(
        restore_all(&version_1("sharded")),
        [
            ("grid".into(), grid),
            ("scalar".into(), Tensor::scalar(7i64)),
            ("string".into(), strings())
        ]
    );
}

#[test]
fn an_output_of_version_1_opens_whole() {
    let mut expected = of_every_dtype();
    expected.retain(|(name, _)| name != "string" && name != "complex128");
    assert_eq!(safetensors::read(&version_1("out.safetensors"), &Heap), Ok(expected));
}

#[test]
fn dumps_of_version_1_open_whole() {
    let no_nans = || Tensor::from_slice([1], &[0i64]).unwrap();
    // After the flag and the size: counts of each class of number, the range, the mean and the
    // variance, the dtype and the shape.
    let summary = |[negative, positive, least, most, mean]: [f64; 5]| {
        let classes = [0.0, 0.0, negative, 1.0, positive, 0.0];
        let rest = [least, most, mean, 35.0 / 12.0, 1.0, 2.0, 2.0, 3.0];
        Tensor::from_slice([16], &[&[1.0, 6.0][..], &classes, &rest].concat()).unwrap()
    };
    let expected = [
        ("float32", "DebugIdentity", count(f32::from)),
        ("float32", "DebugNanCount", no_nans()),
        ("float32", "DebugNumericSummary", summary([0.0, 5.0, 0.0, 5.0, 2.5])),
        ("string", "DebugIdentity", strings()),
        ("string", "DebugNanCount", no_nans()),
        ("scope/negative", "DebugIdentity", count(|it| -f32::from(it))),
        ("scope/negative", "DebugNanCount", no_nans()),
        ("scope/negative", "DebugNumericSummary", summary([5.0, 0.0, -5.0, -0.0, -2.5])),
    ];
    let all = dumps::list(&version_1("dumps")).unwrap();
    let read = all.iter().map(|it| (&*it.label.node, &*it.label.op, it.read().unwrap().unwrap()));
    assert_eq!(Vec::from_iter(read), expected);
    assert!(all.iter().all(|it| it.label.device == "/job:worker/replica:0/task:1/device:CPU:0"));
    let printed = json(&mut tensorlane(["dumps", "stored/v1/dumps", "float32"]));
    assert_eq!(printed[0]["values"], json!([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]));
}
