use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use tensorlane_base::ErrorKind::{self, *};
use tensorlane_base::Result;
use tensorlane_formats::parse_graph;
use tensorlane_graph::Graph;
use tensorlane_tensor::{Heap, Tensor};

use super::*;

/// Runs an op whose attributes are given as text.
fn run(files: &Files, op: &str, attrs: &[(&str, &str)], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut text = String::new();
    let mut fields = String::new();
    for (at, input) in inputs.iter().enumerate() {
        let dtype = format!("attr {{ key: 'dtype' value {{ type: {} }} }}", input.dtype() as i32);
        text += &format!("node {{ name: 'x{at}' op: 'Placeholder' {dtype} }}");
        fields += &format!("input: 'x{at}' ");
    }
    fields
        .extend(attrs.iter().map(|(key, it)| format!("attr {{ key: '{key}' value {{ {it} }} }}")));
    let text = format!("{text} node {{ name: 'op' op: '{op}' {fields} }}");
    let graph = Graph::from_def(parse_graph(&text)?)?;
    let mut outputs = Vec::new();
    let node = &graph.nodes()[graph.find("op").unwrap()];
    kernel(node, files).unwrap()?.run(&mut inputs.to_vec(), &Heap, &mut outputs)?;
    Ok(outputs)
}

fn word(word: &str) -> Tensor {
    Tensor::from_strings([], &[word]).unwrap()
}

fn words(words: &[&str]) -> Tensor {
    Tensor::from_strings([words.len()], words).unwrap()
}

const INT: [(&str, &str); 1] = [("dtypes", "list { type: DT_INT32 }")];

/// Saves `value` as one of the two elements of `v`.
fn save(files: &Files, prefix: &str, at: usize, value: i32) -> Result<Vec<Tensor>> {
    let slice = words(&[&format!("2 {at},1")]);
    let value = Tensor::from_slice([1], &[value])?;
    run(files, "SaveV2", &INT, &[word(prefix), words(&["v"]), slice, value])
}

fn restore(files: &Files, prefix: &str, slice: &str) -> Result<Vec<i32>> {
    let outputs = run(files, "RestoreV2", &INT, &[word(prefix), words(&["v"]), words(&[slice])])?;
    Ok(outputs[0].as_slice()?.to_vec())
}

fn merge(files: &Files, sources: &[&str], prefix: &str) -> Result<Vec<Tensor>> {
    run(files, "MergeV2Checkpoints", &[], &[words(sources), word(prefix)])
}

fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string());
    let mut names: Vec<_> = names.map(Result::unwrap).collect();
    names.sort();
    names
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, hint: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(hint), "{error:?}");
}

#[test]
fn names_are_made_as_tensorflow_makes_them() {
    let run = |op, attrs: &[(&str, &str)], inputs: &[_]| run(&Files::Nowhere, op, attrs, inputs);
    let base = word("m");
    let three = Tensor::scalar(3);
    let many = Tensor::scalar(123_456);
    let name = run("ShardedFilename", &[], &[base.clone(), three.clone(), many]);
    assert_eq!(name.unwrap(), [word("m-00003-of-123456")]);
    assert_eq!(run("ShardedFilespec", &[], &[base, three]).unwrap(), [word("m-?????-of-00003")]);

    let join =
        |inputs: [_; 3]| run("StringJoin", &[("N", "i: 3"), ("separator", "s: '/'")], &inputs);
    assert_eq!(join([word("a"), word(""), word("c")]).unwrap(), [word("a//c")]);
    let joined = join([word("a"), words(&["b", ""]), words(&["c", "de"])]);
    assert_eq!(joined.unwrap(), [words(&["a/b/c", "a//de"])]);
    assert_eq!(join([word("a"), words(&[]), word("c")]).unwrap(), [words(&[])]);
    refused(join([word("a"), words(&["b"]), words(&["c", "d"])]), InvalidArgument, "string[2]");

    let input = [words(&["s3://a", "xs3://a", "s3://a\nb", "a", "ab"])];
    let matches = |pattern: &str| {
        let attr = format!("s: '{pattern}'");
        run("StaticRegexFullMatch", &[("pattern", &attr)], &input)
            .map(|outputs| outputs[0].as_slice::<bool>().unwrap().to_vec())
    };
    assert_eq!(matches("^s3://.*").unwrap(), [true, false, false, false, false]);
    assert_eq!(matches("a|ab|3").unwrap(), [false, false, false, true, true]);
    refused(matches("a)|(b"), InvalidArgument, "is invalid");
    refused(matches("(a{1000}){1000}"), InvalidArgument, "is invalid");
}

#[test]
fn a_sharded_save_is_restored() {
    let folder = tempfile::tempdir().unwrap();
    let at = |path: &str| format!("{}/{path}", folder.path().display());
    for files in [Files::Anywhere, Files::Under(folder.path().into())] {
        save(&files, &at("m_temp/0"), 0, 7).unwrap();
        save(&files, &at("m_temp/1"), 1, 8).unwrap();
        merge(&files, &[&at("m_temp/0"), &at("m_temp/1")], &at("m")).unwrap();
        assert_eq!(listing(&folder), ["m.data-00000-of-00002", "m.data-00001-of-00002", "m.index"]);
        assert_eq!(restore(&files, &at("m"), "").unwrap(), [7, 8]);
        assert_eq!(restore(&files, &format!("file://{}", at("m")), "2 1,1").unwrap(), [8]);

        refused(restore(&files, &at("none/m"), ""), NotFound, "none/m.index");
        refused(restore(&files, "gs://bucket/m", ""), Unimplemented, "not a local file");
        refused(restore(&files, &at("m\0"), ""), InvalidArgument, "zero byte");
        let float = [("dtypes", "list { type: DT_FLOAT }")];
        let read = |names| run(&files, "RestoreV2", &float, &[word(&at("m")), names, words(&[""])]);
        refused(read(words(&["v"])), InvalidArgument, "as float32, but the checkpoint has int32");
        refused(read(words(&["w"])), NotFound, "Key w not found");
        refused(read(words(&["v", "v"])), InvalidArgument, "tensor_names must list 1");
    }
}

#[test]
fn no_path_leads_out_of_the_folder() {
    let top = tempfile::tempdir().unwrap();
    let at = |path: &str| format!("{}/{path}", top.path().display());
    let files = Files::Under(at("alias").into());
    for (prefix, slot) in [("in/m", 0), ("in/sub/m", 1), ("inner/m", 1)] {
        save(&Files::Anywhere, &at(prefix), slot, 7).unwrap();
    }
    for (link, target) in [
        ("alias", "in"),
        ("in/near", "sub"),
        ("in/up", "../inner"),
        ("in/far", &at("inner")),
        ("in/link.index", "../inner/m.index"),
        ("in/link.data-00000-of-00001", "../inner/m.data-00000-of-00001"),
    ] {
        symlink(target, at(link)).unwrap();
    }
    let before = [listing(&top), listing(at("in")), listing(at("inner"))];
    for path in ["inner/m", "in/../inner/m", "in/up/m", "in/far/m", "in/sub/../../m", "new/m"] {
        let path = at(path);
        let hint = "--files-under or ServerOptions::files";
        refused(restore(&files, &path, "2 1,1"), PermissionDenied, hint);
        refused(save(&files, &path, 0, 8), PermissionDenied, hint);
        refused(merge(&files, &[&path], &at("in/all")), PermissionDenied, hint);
        refused(merge(&files, &[&at("in/m")], &path), PermissionDenied, hint);
    }
    refused(restore(&files, &at("in/link"), "2 1,1"), PermissionDenied, "--files-under");
    refused(restore(&files, "m", ""), PermissionDenied, "--files-under");
    refused(restore(&Files::Nowhere, &at("in/m"), ""), PermissionDenied, "--files-under");
    refused(save(&Files::Nowhere, &at("in/m"), 0, 8), PermissionDenied, "--files-under");
    assert_eq!([listing(&top), listing(at("in")), listing(at("inner"))], before);

    // Saving over a link replaces the link.
    save(&files, &at("in/link"), 1, 9).unwrap();
    assert_eq!(restore(&Files::Anywhere, &at("inner/m"), "2 1,1").unwrap(), [7]);
    for path in ["alias/near/m", "in/sub/../sub/m"] {
        assert_eq!(restore(&files, &at(path), "2 1,1").unwrap(), [7]);
    }
}

#[test]
fn a_folder_that_turns_into_a_link_is_never_followed_out() {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    let top = tempfile::tempdir().unwrap();
    let at = |path: &str| format!("{}/{path}", top.path().display());
    let files = Files::Under(at("in").into());
    let done = AtomicBool::new(false);
    ["in/sub", "out"].iter().for_each(|path| fs::create_dir_all(at(path)).unwrap());
    symlink("../out", at("in/link")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                renameat_with(CWD, at("in/sub"), CWD, at("in/link"), RenameFlags::EXCHANGE)
                    .unwrap();
            }
        });
        (0..200).for_each(|_| drop(save(&files, &at("in/sub/m"), 0, 7)));
        done.store(true, Ordering::Relaxed);
    });
    assert_eq!(listing(at("out")), [""; 0]);
}
