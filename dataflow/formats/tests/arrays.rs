//! `.npy` and safetensors files.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tensorlane_base::Result;
use tensorlane_formats::{npy, safetensors};
use tensorlane_tensor::{Complex, Heap, Tensor, bf16, f16};

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data").join(name)
}

fn read_npy(bytes: &[u8]) -> Result<Tensor> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    npy::read(file.path(), &Heap)
        .inspect_err(|error| assert!(error.to_string().contains(file.path().to_str().unwrap())))
}

fn array(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Result<Tensor> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    read_npy(&[b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), data].concat())
}

fn samples() -> Vec<(String, Tensor)> {
    let tensors = [
        Tensor::from_slice([3], &[true, false, true]),
        Tensor::from_slice([], &[f16::NAN]),
        Tensor::from_slice::<i16>([0, 5], &[]),
        Tensor::from_slice([2, 1, 20], &[u64::MAX - 1; 40]),
        Tensor::from_slice([1], &[Complex::new(1f32, -2.0)]),
    ];
    tensors.into_iter().enumerate().map(|(i, it)| (format!("a/\"é:{i}"), it.unwrap())).collect()
}

#[test]
fn every_way_that_numpy_saves_an_array_reads_the_same() {
    let plain = npy::read(&data("x.npy"), &Heap).unwrap();
    assert_eq!(format!("{plain:?}"), "float32[4, 4]");
    for variant in ["fortran", "big_endian", "v2", "v3"] {
        assert_eq!(npy::read(&data(&format!("x_{variant}.npy")), &Heap).as_ref(), Ok(&plain));
    }
}

#[test]
fn orders_endianness_and_strings() {
    let by_column = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
    let by_row = Tensor::from_slice([2, 3, 2], &Vec::from_iter(0u8..12));
    assert_eq!(array("'|u1'", "True", "(2L, 3L, 2L)", &by_column), by_row);
    assert_eq!(array("'<f8'", "True", "(0, 2)", &[]), Tensor::from_slice::<f64>([0, 2], &[]));
    let parts = [1f32.to_be_bytes(), 2f32.to_be_bytes()].concat();
    assert_eq!(array("'>c8'", "True", "()", &parts), Ok(Tensor::scalar(Complex::new(1f32, 2.0))));
    assert_eq!(array("'|b1'", "False", "(2,)", &[0, 255]), Tensor::from_slice([2], &[false, true]));

    let strings = |strings: [&str; 2]| Tensor::from_strings([2], &strings);
    assert_eq!(array("'|S3'", "False", "(2,)", b"a\0bc\0\0"), strings(["a\0b", "c"]));
    assert_eq!(array("'<U0'", "False", "(2,)", b""), strings(["", ""]));
    let wide: Vec<_> = "🦀é€\0".chars().flat_map(|c| u32::from(c).to_be_bytes()).collect();
    assert_eq!(array("'>U2'", "False", "(2,)", &wide), strings(["🦀é", "€"]));
}

#[test]
fn what_is_not_a_plain_array_is_explained() {
    for (result, hint) in [
        (array("'|O'", "False", "(1,)", b"pickle"), "Python objects"),
        (array("[('a', '<f4')]", "False", "(1,)", &[0; 4]), "structured"),
        (array("'<M8[s]'", "False", "(1,)", &[0; 8]), "dtype 'M8[s]'"),
        (array("'<f4'", "False", "(3,)", &[0; 11]), "takes 12 bytes, but only 11 are left"),
        (array("'<f4'", "False", "(1000000000000000,)", &[]), "cut short"),
        (array("'<c16'", "False", "(4611686018427387904,)", &[]), "too many bytes"),
        (array("'|S0'", "False", "(1000000000000,)", &[]), "the most is"),
        (array("'<f4'", "False", "(-1,)", &[]), "'shape'"),
        (array("'<f4'", "1", "()", &[]), "'fortran_order'"),
        (array("'<U1'", "False", "()", &[0, 0xd8, 0, 0]), "U+D800"),
        (read_npy(b"PK\x03\x04 and so on"), ".npz"),
        (read_npy(b"1.0, 2.0, 3.0\n"), "not an .npy file"),
        (read_npy(b"\x93NUMPY\x04\0"), "version 4.0"),
        (read_npy(b"\x93NUMPY\x02\0\xff\xff\xff\xff"), "the most is 1048576"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(hint), "{message}");
    }
    let whole = fs::read(data("x.npy")).unwrap();
    assert!((0..whole.len()).all(|len| read_npy(&whole[..len]).is_err()));
}

#[test]
fn what_is_written_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    for (_, tensor) in samples() {
        npy::write(&path, &tensor).unwrap();
        assert_eq!(npy::read(&path, &Heap), Ok(tensor));
    }
    let tensors = [samples(), vec![("b".into(), Tensor::scalar(bf16::ONE))]].concat();
    safetensors::write(&path, &[tensors.clone(), samples()].concat()).unwrap();
    assert_eq!(safetensors::read(&path, &Heap), Ok(tensors));

    let whole = fs::read(&path).unwrap();
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        assert!(safetensors::read(&path, &Heap).is_err());
    }
}

#[test]
fn a_file_from_the_reference_library_is_read() {
    let tensors = safetensors::read(&data("cross_task_edges.safetensors"), &Heap).unwrap();
    assert!(tensors.contains(&("x".into(), npy::read(&data("x.npy"), &Heap).unwrap())));
}

#[test]
fn a_failed_write_leaves_the_folder_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    fs::write(&path, "earlier").unwrap();
    let named = |name: &str, tensor| (name.to_owned(), tensor);
    let text = Tensor::from_strings([], &["a"]).unwrap();
    for (path, tensors, hint) in [
        (path.clone(), vec![named("s", text)], "'s' is string[]"),
        (path.clone(), vec![named("a", Tensor::scalar(1)), named("a", Tensor::scalar(2))], "two"),
        (path.clone(), vec![named("__metadata__", Tensor::scalar(1))], "reserves"),
        (folder.path().into(), samples(), "plain file"),
        (folder.path().join("no/out"), samples(), "no folder"),
    ] {
        let message = safetensors::write(&path, &tensors).unwrap_err().to_string();
        assert!(message.starts_with(path.to_str().unwrap()) && message.contains(hint), "{message}");
    }
    assert_eq!(fs::read(&path).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn permissions_and_links_are_as_after_an_ordinary_write() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, plain, link] = ["ours", "plain", "link"].map(|name| folder.path().join(name));
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&plain, "").unwrap();
    safetensors::write(&ours, &[]).unwrap();
    assert_eq!(mode(&ours), mode(&plain));

    fs::set_permissions(&ours, Permissions::from_mode(0o640)).unwrap();
    symlink(&ours, &link).unwrap();
    safetensors::write(&link, &samples()).unwrap();
    assert_eq!((mode(&ours), safetensors::read(&ours, &Heap)), (0o640, Ok(samples())));
}
