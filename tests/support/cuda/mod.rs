//! The CUDA libraries that tests load: a double, or with `REAL_GPU` set, the machine's own.
#![allow(dead_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

const SOURCE: &str = include_str!("double.cc");

pub fn is_real() -> bool {
    env::var_os("REAL_GPU").is_some()
}

/// The value of `LD_LIBRARY_PATH` for a rank that is to have a GPU.
pub fn library_path() -> String {
    static DOUBLE: LazyLock<PathBuf> = LazyLock::new(build);
    let usual = env::var("LD_LIBRARY_PATH").unwrap_or_default();
    if is_real() { usual } else { format!("{}:{usual}", DOUBLE.display()) }
}

/// The folder outlasts the run, so a guest finds what its host has built.
fn build() -> PathBuf {
    let mut hash = DefaultHasher::new();
    SOURCE.hash(&mut hash);
    let parent = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    let folder = parent.join(format!("cuda-{:x}", hash.finish()));
    if !folder.exists() {
        let draft = tempfile::tempdir_in(parent).unwrap();
        let mut compiler = Command::new("c++")
            .args([
                "-x",
                "c++",
                "-std=c++20",
                "-Wall",
                "-Werror",
                "-shared",
                "-fPIC",
                "-Wl,-z,nodelete",
                "-",
                "-o",
            ])
            .arg(draft.path().join("libcuda.so.1"))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        compiler.stdin.take().unwrap().write_all(SOURCE.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
        for name in ["libnvrtc.so.12", "libcublas.so.12"] {
            symlink("libcuda.so.1", draft.path().join(name)).unwrap();
        }
        // The toolkit has a stub of this name, which must not be taken for the driver.
        let mut stub = Command::new("c++");
        stub.args(["-x", "c++", "-shared", "/dev/null", "-o"]).arg(draft.path().join("libcuda.so"));
        assert!(stub.status().unwrap().success());
        // Some tests run as another user.
        fs::set_permissions(draft.path(), fs::Permissions::from_mode(0o755)).unwrap();
        // If this fails, another process was quicker.
        let _ = fs::rename(draft.path(), &folder);
    }
    folder
}
