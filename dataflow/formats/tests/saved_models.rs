//! SavedModels that scripts/tensorflow/checkpoint_cases.py had TensorFlow write.

use std::fs;
use std::path::{Path, PathBuf};

use tensorlane_formats::saved_model::{SavedModel, Setup};

fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recorded").join(name)
}

#[test]
fn text_and_binary_give_the_same_model() {
    let [binary, text] = ["binary", "text"].map(|name| {
        let folder = recorded(name);
        let model = SavedModel::read(&folder, &["serve"]).unwrap();
        let asset = ("words:0".to_owned(), folder.join("assets/words.txt"));
        let prefix = ("save/Const:0".to_owned(), folder.join("variables/variables"));
        let restore =
            Setup { target: "save/restore_all".into(), feeds: vec![asset.clone(), prefix] };
        assert_eq!(model.setup, [restore, Setup { target: "main".into(), feeds: vec![asset] }]);
        model
    });
    assert_eq!((&binary.graph, &binary.signatures), (&text.graph, &text.signatures));
    let signature = &binary.signatures["predict"];
    assert!(signature.inputs.keys().eq(["few.dense_shape", "few.indices", "few.values", "in"]));
    assert_eq!(signature.inputs["few.indices"].tensor, "sparse/indices:0");
    assert_eq!(signature.outputs["out"].tensor, "y:0");
}

#[test]
fn the_tags_must_be_exactly_a_meta_graphs() {
    let read = |tags: &[&str]| SavedModel::read(&recorded("binary"), tags);
    assert!(read(&["cpu", "train"]).unwrap().signatures.is_empty());
    let message = read(&["train"]).unwrap_err().to_string();
    assert!(message.ends_with("the tags 'train'; there is 'cpu,train', 'serve'"), "{message}");
}

#[test]
fn a_model_that_is_missing_or_cut_short_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = || SavedModel::read(folder.path(), &["serve"]).unwrap_err().to_string();
    assert!(refusal().contains("has no saved_model.pb"));
    for (kind, name) in [("text", "saved_model.pbtxt"), ("binary", "saved_model.pb")] {
        let bytes = fs::read(recorded(kind).join(name)).unwrap();
        let file = folder.path().join(name);
        assert_eq!(SavedModel::folder(&file), Some(folder.path()));
        for at in (100..bytes.len() - 2).step_by(bytes.len() / 20) {
            fs::write(&file, &bytes[..at]).unwrap();
            assert!(refusal().contains("SavedModel"), "{}", refusal());
        }
    }
}
