//! Checkpoints, against those that scripts/tensorflow/checkpoint_cases.py had TensorFlow write.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tensorlane_base::{ErrorKind, Result};
use tensorlane_formats::checkpoint::{self, FileSystem, Item, Merge, Reader, Slice};
use tensorlane_tensor::{BufferMut, DType, Heap, Shape, Tensor, raw};

/// A name, a slice and the elements.
type Saved = (&'static [u8], String, Tensor);

fn recorded() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recorded")
}

/// The files in `folder` whose names start with `start`. A folder among them is empty.
fn files(folder: &Path, start: &str) -> BTreeMap<String, Vec<u8>> {
    let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap()).filter(|it| it.starts_with(start));
    names.map(|name| (name.clone(), fs::read(folder.join(name)).unwrap_or_default())).collect()
}

fn write(prefix: &Path, saved: &[Saved]) -> Result<()> {
    let items = saved.iter().map(|(name, slice, tensor)| {
        Ok(Item { name, slice: Slice::parse(slice.as_bytes())?, tensor })
    });
    checkpoint::write(&FileSystem, prefix, &items.collect::<Result<Vec<_>>>()?)
}

fn read(prefix: &Path, name: &[u8], slice: &str) -> Result<Tensor> {
    Reader::open(&FileSystem, prefix)?.read(name, Slice::parse(slice.as_bytes())?.as_ref(), &Heap)
}

fn merge(folder: &Path, sources: &[&str], prefix: &str, how: Merge) -> Result<()> {
    let sources: Vec<_> = sources.iter().map(|source| folder.join(source)).collect();
    let sources: Vec<_> = sources.iter().map(PathBuf::as_path).collect();
    checkpoint::merge(&FileSystem, &sources, &folder.join(prefix), how)
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, hint: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(hint), "{error:?}");
}

fn saved(name: &'static [u8], slice: &str, tensor: Result<Tensor>) -> Saved {
    (name, slice.into(), tensor.unwrap())
}

fn number(name: &'static [u8], value: i32) -> Saved {
    saved(name, "", Ok(Tensor::scalar(value)))
}

fn dtypes() -> Vec<Saved> {
    use DType::*;
    let ramp = |dtype: DType| {
        let bytes: Vec<_> = (0..6 * dtype.size().unwrap() as u8).collect();
        let buffer = BufferMut::copy_of(&Heap, &bytes).unwrap().freeze();
        let tensor = raw::from_parts(dtype, Shape::new(&[2, 3]).unwrap(), buffer);
        saved(dtype.name().as_bytes(), "", tensor)
    };
    let numbers =
        [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Complex64, Complex128];
    let strings: [&[u8]; 4] = [b"", b"a\0\xff", &[b'x'; 130], b"z"];
    let others = [
        saved(b"bool", "", Tensor::from_slice([2], &[true, false])),
        saved(b"empty", "", Tensor::from_slice::<f32>([0, 4], &[])),
        saved(b"no_strings", "", Tensor::from_strings([0], &[""; 0])),
        saved(b"scalar", "", Ok(Tensor::scalar(7i64))),
        saved(b"string", "", Tensor::from_strings([2, 2], &strings)),
    ];
    numbers.into_iter().map(ramp).chain(others).collect()
}

/// Part of a 3 by 4 by 5 tensor that counts from 0, from the start and length on each axis.
fn grid([(i, ni), (j, nj), (k, nk)]: [(usize, usize); 3]) -> Result<Tensor> {
    let inside = |n: &usize| {
        (i..i + ni).contains(&(n / 20))
            && (j..j + nj).contains(&(n / 5 % 4))
            && (k..k + nk).contains(&(n % 5))
    };
    let values: Vec<_> = (0..60).filter(inside).map(|n| n as i16).collect();
    Tensor::from_slice([ni, nj, nk], &values)
}

fn shards() -> [Vec<Saved>; 2] {
    let far = |start: u64| {
        saved(b"far\0\xff", &format!("{} {start},1", i64::MAX), Tensor::from_slice([1], &[true]))
    };
    let mut first = vec![
        saved(b"grid", "3 4 5 0,1:-:-", grid([(0, 1), (0, 4), (0, 5)])),
        saved(b"grid", "3 4 5 1,2:0,4:0,2", grid([(1, 2), (0, 4), (0, 2)])),
        saved(b"words", "3 0,2", Tensor::from_strings([2], &["one", ""])),
    ];
    first.extend([63, 64, 8192, 1 << 55, 1 << 62].map(far));
    let second = vec![
        saved(b"grid", "3 4 5 1,2:0,1:2,3", grid([(1, 2), (0, 1), (2, 3)])),
        saved(b"grid", "3 4 5 1,2:1,3:2,3", grid([(1, 2), (1, 3), (2, 3)])),
        saved(b"words", "3 2,1", Tensor::from_strings([1], &["three"])),
        saved(b"whole", "2 0,2", Tensor::from_slice([2], &[1.5f32, 2.5])),
    ];
    [first, second]
}

#[test]
fn what_tensorflow_wrote_is_read() {
    for (prefix, all) in [("dtypes", dtypes()), ("sharded", shards().concat())] {
        for (name, slice, tensor) in all {
            assert_eq!(read(&recorded().join(prefix), name, &slice), Ok(tensor));
        }
    }
}

#[test]
fn what_is_written_and_merged_is_tensorflows_to_the_byte() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    write(&folder.join("dtypes"), &dtypes()).unwrap();
    assert_eq!(files(folder, ""), files(&recorded(), "dtypes"));

    let [first, second] = shards();
    write(&folder.join("sharded_parts/0"), &first).unwrap();
    write(&folder.join("sharded_parts/1"), &second).unwrap();
    let how = Merge { remove_folders: true, allow_missing: false };
    merge(folder, &["sharded_parts/0", "sharded_parts/1"], "sharded", how).unwrap();
    assert_eq!(files(folder, "sharded"), files(&recorded(), "sharded"));
}

#[test]
fn any_slice_is_read_whatever_slices_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let whole = folder.path().join("whole");
    let sliced = recorded().join("sharded");
    write(&whole, &[saved(b"grid", "", grid([(0, 3), (0, 4), (0, 5)]))]).unwrap();
    let ranges = |dim| (0..dim).flat_map(move |at| (1..=dim - at).map(move |len| (at, len)));
    for (a, b) in ranges(3).flat_map(|a| ranges(4).map(move |b| (a, b))) {
        for c in ranges(5) {
            let slice = format!("3 4 5 {},{}:{},{}:{},{}", a.0, a.1, b.0, b.1, c.0, c.1);
            assert_eq!(read(&whole, b"grid", &slice), grid([a, b, c]), "{slice}");
            assert_eq!(read(&sliced, b"grid", &slice), grid([a, b, c]), "{slice}");
        }
    }
    assert_eq!(read(&sliced, b"grid", ""), read(&whole, b"grid", ""));
    assert_eq!(read(&sliced, b"words", "3 1,2"), Tensor::from_strings([2], &["", "three"]));
    let empty = read(&recorded().join("dtypes"), b"empty", "0 4 -:1,2");
    assert_eq!(empty, Tensor::from_slice::<f32>([0, 2], &[]));
}

#[test]
fn a_tensor_larger_than_any_buffer_comes_back_whole_and_in_part() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("big");
    let values = Vec::from_iter(0..600_000);
    let big = Tensor::from_slice([3, 200_000], &values);
    write(&prefix, &[number(b"before", 1), saved(b"big", "", big.clone())]).unwrap();
    assert_eq!(read(&prefix, b"big", ""), big);
    let middle = Tensor::from_slice([1, 199_990], &values[200_005..399_995]);
    assert_eq!(read(&prefix, b"big", "3 200000 1,1:5,199990"), middle);
}

#[test]
fn every_changed_byte_and_every_cut_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("sharded");
    let intact = files(&recorded(), "sharded");
    intact.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let all = shards().concat();
    let read_all = || {
        let reader = Reader::open(&FileSystem, &prefix)?;
        all.iter().try_for_each(|(name, slice, tensor)| {
            let slice = Slice::parse(slice.as_bytes())?;
            assert_eq!(&reader.read(name, slice.as_ref(), &Heap)?, tensor);
            Ok(())
        })
    };
    for (name, bytes) in &intact {
        let with = |bytes: &[u8]| -> Result<()> {
            // Some file systems sync a file that is truncated and written again.
            fs::remove_file(folder.path().join(name))?;
            fs::write(folder.path().join(name), bytes)?;
            read_all()
        };
        for at in 0..bytes.len() {
            refused(with(&bytes[..at]), ErrorKind::DataLoss, "sharded");
            for flip in [1 << (at % 8), 0xff] {
                let mut damaged = bytes.clone();
                damaged[at] ^= flip;
                refused(with(&damaged), ErrorKind::DataLoss, "sharded");
            }
        }
        with(bytes).unwrap();
    }
}

#[test]
fn what_is_not_there_is_named() {
    use ErrorKind::*;
    let prefix = recorded().join("sharded");
    refused(read(&recorded().join("none"), b"grid", ""), NotFound, "none.index");
    refused(read(&prefix, b"bias", ""), NotFound, "Key bias not found in checkpoint");
    refused(read(&prefix, b"", ""), NotFound, "not found");
    refused(read(&prefix, b"words", "4 0,1"), InvalidArgument, "the stored shape [3]");
    refused(read(&prefix, b"far\0\xff", ""), InvalidArgument, "hold only 5 of");
    for slice in ["3", "3 1", "3 1,0", "3 -1,1", "3 2,2", "3 -:-", "x -", "3 9223372036854775807,9"]
    {
        refused(read(&prefix, b"words", slice), InvalidArgument, slice);
    }

    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let pair = Tensor::from_slice([2], &[1, 2]);
    write(&prefix, &[saved(b"v", "4 0,2", pair.clone()), saved(b"v", "4 1,2", pair)]).unwrap();
    refused(read(&prefix, b"v", ""), DataLoss, "overlap");
    let shard = folder.path().join("model.data-00000-of-00001");
    fs::remove_file(&shard).unwrap();
    refused(read(&prefix, b"v", "4 0,1"), NotFound, "model.data-00000-of-00001");
    rustix::fs::mkfifoat(rustix::fs::CWD, &shard, 0o600.into()).unwrap();
    refused(read(&prefix, b"v", "4 0,1"), FailedPrecondition, "a pipe");
}

#[test]
fn a_failed_write_leaves_the_folder_as_it_was() {
    use ErrorKind::*;
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    write(&folder.join("model"), &[number(b"a", 1)]).unwrap();
    fs::create_dir(folder.join("blocked.index")).unwrap();
    let before = files(folder, "");
    let one = |slice| saved(b"v", slice, Tensor::from_slice([1], &[1]));
    for prefix in [folder.join("model"), folder.join("new/model")] {
        let refuse = |items: &[_], hint| refused(write(&prefix, items), InvalidArgument, hint);
        refuse(&[number(b"a", 2), number(b"a", 3)], "duplicate key 'a'");
        refuse(&[number(b"", 2)], "needs a name");
        refuse(&[one("4 0,2")], "int32[1] does not match the slice [0:2] of [4]");
        refuse(&[one("4 0,1"), one("4 0,1")], "duplicate key");
        refuse(&[one("4 0,1"), one("5 1,1")], "differ in dtype or shape");
    }
    refused(write(&folder.join("a/b/model"), &[number(b"a", 2)]), NotFound, "/a: ");
    refused(write(&folder.join("blocked"), &[number(b"a", 2)]), FailedPrecondition, "a folder");
    assert_eq!(files(folder, ""), before);

    write(&folder.join("model"), &[number(b"a", 2)]).unwrap();
    assert_eq!(read(&folder.join("model"), b"a", ""), Ok(Tensor::scalar(2)));
}

#[test]
fn merging_refuses_clashes_and_gaps_and_may_grow_a_checkpoint() {
    use ErrorKind::*;
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for (prefix, name) in [("a", b"a"), ("again", b"a"), ("part/b", b"b"), ("lost", b"c")] {
        write(&folder.join(prefix), &[number(name, name[0].into())]).unwrap();
    }
    fs::remove_file(folder.join("lost.data-00000-of-00001")).unwrap();
    let before = files(folder, "");
    let strict = Merge::default();
    let lenient = Merge { allow_missing: true, ..strict };
    refused(merge(folder, &["a", "again"], "all", strict), InvalidArgument, "duplicate key 'a'");
    refused(merge(folder, &["a", "none"], "all", strict), InvalidArgument, "none.index");
    refused(merge(folder, &["none"], "all", lenient), InvalidArgument, "none of the 1");
    refused(merge(folder, &["a", "lost"], "new/all", lenient), NotFound, "lost.data");
    assert_eq!(files(folder, ""), before);

    merge(folder, &["part/b", "none", "part/../a"], "a", lenient).unwrap();
    assert_eq!(read(&folder.join("a"), b"a", ""), Ok(Tensor::scalar(97)));
    assert_eq!(read(&folder.join("a"), b"b", ""), Ok(Tensor::scalar(98)));
    assert_eq!((files(folder, "a.").len(), files(&folder.join("part"), "").len()), (3, 0));
}
