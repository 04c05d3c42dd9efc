//! GraphDefs and their tensors, as TensorFlow writes them and as they get damaged.

use std::fs;
use std::path::{Path, PathBuf};

use tensorlane_base::{ErrorKind, Result};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{self, AttrValue, GraphDef, NameAttrList, NodeDef};
use tensorlane_formats::{MAX_GRAPH_BYTES, parse_graph, read_graph};
use tensorlane_tensor::{Complex, Heap, Tensor, f16};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

fn read(bytes: impl AsRef<[u8]>) -> Result<GraphDef> {
    let file = tempfile::NamedTempFile::with_prefix("model").unwrap();
    fs::write(&file, bytes).unwrap();
    read_graph(file.path()).inspect_err(|error| {
        assert!(error.to_string().starts_with(&format!("{}: ", file.path().display())), "{error}");
    })
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, hint: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(hint) && message.len() < 500, "{message}");
}

fn tensor(text: &str) -> Result<Tensor> {
    let graph =
        parse_graph(&format!("node {{ attr {{ key: 'v' value {{ tensor {{ {text} }}}}}}}}"))?;
    let Some(Value::Tensor(proto)) = &graph.node[0].attr["v"].value else { unreachable!() };
    proto::tensor_from_proto(proto, &Heap)
}

#[test]
fn text_and_binary_give_the_same_graph() {
    let text = fs::read_to_string(fixture("awkward.pbtxt")).unwrap();
    for written in ["library {", "debug_info {", "experimental_type {", "nan", "-inf", "\\377"] {
        assert!(text.contains(written), "the fixture has lost its {written}");
    }
    // Compared as bytes, because the graph holds a NaN.
    let binary = proto::encode_graph(&read_graph(&fixture("awkward.pb")).unwrap());
    let edited = format!("\u{feff}# A comment's {{\r\n{}", text.replace('\n', " # }\r\n"));
    for text in [&text, &edited, &format!("\n{text}")] {
        assert!(proto::encode_graph(&read(text).unwrap()) == binary);
    }
    assert!(proto::encode_graph(&proto::decode_graph(&binary).unwrap()) == binary);
}

#[test]
fn every_spelling_of_the_text_format() {
    let plain = parse_graph("node { name: 'a' op: 'b' } node { input: 'c' input: 'd' }").unwrap();
    for text in [
        "node: <name: \"a\", op: 'b'>; debug_info: <>, node {input: ['c', 'd']}",
        "node: [{name: '\\x61' experimental_type: {args {}}; op: '' 'b'}, {input: 'c' input: 'd'}]",
    ] {
        assert_eq!(parse_graph(text).unwrap(), plain);
    }
    refused(parse_graph("node {}\n\nnode {\n nmae: 'x' }"), "line 3: field 'nmae' not found");
    refused(parse_graph("node {} debug_info { traces {"), "ends inside");
    let library =
        parse_graph("library { function: [{ new: 'a' 'b', ret { key: 'c' new: [1] } }] }");
    assert!(library.unwrap().library.unwrap().function[0].ret.contains_key("c"));
    refused(parse_graph(&format!("version: '{}'", "x".repeat(9999))), "expected an integer");
}

#[test]
fn a_cut_or_damaged_file_never_passes_for_the_whole() {
    for name in ["awkward.pb", "awkward.pbtxt"] {
        let bytes = fs::read(fixture(name)).unwrap();
        let whole = read(&bytes).unwrap();
        for at in (0..bytes.len()).step_by(bytes.len() / 500) {
            // A cut that falls between two nodes leaves a valid graph of the first few.
            if let Ok(part) = read(&bytes[..at]) {
                let names = |graph: &GraphDef| graph.node.iter().map(|n| n.name.clone()).collect();
                let part: Vec<_> = names(&part);
                let whole: Vec<_> = names(&whole);
                assert!(whole.starts_with(&part));
            }
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << (at % 8);
            drop(read(damaged));
        }
    }
    refused(read(&fs::read(fixture("awkward.pb")).unwrap()[..100]), "cut short");
}

#[test]
fn other_files_are_told_apart() {
    for (bytes, hint) in [
        (&b""[..], "empty"),
        (b"\n# nothing\n", "no nodes"),
        (b"\x08\x01\x12\x02\x0a\x00", "SavedModel"),
        (b"saved_model_schema_version: 1", "SavedModel"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "line 1"),
        (b"\x89PNG\r\n\x1a\n", "not a GraphDef"),
        (b"node { name: '\xe9' }", "UTF-8"),
    ] {
        refused(read(bytes), hint);
    }
    let folder = tempfile::tempdir().unwrap();
    refused(read_graph(folder.path()), "folder");
    let file = folder.path().join("saved_model.pb");
    assert_eq!(read_graph(&file).unwrap_err().kind(), ErrorKind::NotFound);
    fs::File::create(&file).unwrap().set_len(MAX_GRAPH_BYTES as u64 + 1).unwrap();
    refused(read_graph(&file), "limit of 2 GiB");
    refused(read_graph(folder.path()), "SavedModel");
}

#[test]
fn nesting_and_swelling_are_bounded() {
    let deep = "attr { value { func { ".repeat(100_000);
    refused(parse_graph(&format!("node {{ {deep}")), "nested more than 64");
    assert!(parse_graph(&format!("debug_info {{ {deep} {}", "}".repeat(300_001))).is_ok());

    let attr = (0..30).fold(Default::default(), |attr, _| {
        let value = Some(Value::Func(NameAttrList { name: String::new(), attr }));
        [("f".to_owned(), AttrValue { value })].into()
    });
    let graph =
        GraphDef { node: vec![NodeDef { attr, ..Default::default() }], ..Default::default() };
    refused(proto::decode_graph(&proto::encode_graph(&graph)), "nested more than 64");
    refused(proto::decode_graph(&[0x7b; 100_000]), "recursion limit");
    refused(proto::decode_graph(&b"\x0a\x00".repeat(proto::MAX_PARTS + 1)), "more than 32000000");
}

#[test]
fn lists_repeat_their_last_value() {
    let three = |dtype: &str, values: &str| {
        tensor(&format!("dtype: DT_{dtype} tensor_shape {{ dim {{ size: 3 }} }} {values}"))
    };
    assert_eq!(three("INT8", "int_val: [1, -2]"), Tensor::from_slice([3], &[1i8, -2, -2]));
    assert_eq!(three("HALF", "half_val: 15360"), Tensor::from_slice([3], &[f16::ONE; 3]));
    assert_eq!(three("DOUBLE", ""), Tensor::from_slice([3], &[0f64; 3]));
    let pairs = Tensor::from_slice([3], &[Complex::new(1f32, 2.0); 3]);
    assert_eq!(three("COMPLEX64", "scomplex_val: [1, 2]"), pairs);
    let words = Tensor::from_strings([3], &["ab", "", ""]);
    assert_eq!(three("STRING", "string_val: ['ab', '']"), words);
    assert_eq!(three("STRING", r"tensor_content: '\2\0\0ab'"), words);

    refused(three("FLOAT", "float_val: [1, 2, 3, 4]"), "3 elements lists 4");
    refused(three("FLOAT", "tensor_content: 'abcd'"), "takes 12 bytes, but has 4");
    refused(three("COMPLEX64", "scomplex_val: 1"), "imaginary");
    refused(three("STRING", r"tensor_content: '\2\0\1ab'"), "does not hold 3 strings");
    refused(three("QINT8", ""), "qint8 is not supported");
}

#[test]
fn a_shape_cannot_exhaust_memory() {
    let of = |dtype: &str, size: i64| {
        tensor(&format!("dtype: DT_{dtype} tensor_shape {{ dim {{ size: {size} }} }}"))
    };
    refused(of("FLOAT", -1), "negative");
    refused(of("FLOAT", 1 << 62), "too many bytes");
    refused(of("FLOAT", 1 << 58), "cannot allocate");
    refused(of("STRING", 1 << 30), "the most is 100000000");
}

#[test]
fn tensors_survive_the_round_trip() {
    for tensor in [
        Tensor::scalar(f32::NAN),
        Tensor::from_slice([2, 20], &[u64::MAX; 40]).unwrap(),
        Tensor::from_slice::<bool>([3, 0], &[]).unwrap(),
        Tensor::from_strings([2], &[&b"\xff\0"[..], b""]).unwrap(),
    ] {
        assert_eq!(proto::tensor_from_proto(&proto::tensor_to_proto(&tensor), &Heap), Ok(tensor));
    }
}
