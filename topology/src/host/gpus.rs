//! Which GPUs this process may use. hwloc lists every one on the bus.

use std::fs;
use std::path::Path;

use rustix::fs::{Access, access};

use crate::Peripheral;

/// The GPUs that the cgroup or container allows, or those of them in `listed`, the entries of
/// `CUDA_VISIBLE_DEVICES`, in that order. `root` is the directory that holds `proc` and `dev`.
pub fn visible(root: &Path, gpus: &[Peripheral], listed: Option<&[String]>) -> Vec<String> {
    let folder = root.join("proc/driver/nvidia/gpus");
    let mut allowed = Vec::new();
    // The driver's directory omits other vendors' GPUs, and those that a container was not given.
    let is_known = |gpu: &&Peripheral| !folder.exists() || folder.join(&gpu.name).exists();
    for Peripheral { name, .. } in gpus.iter().filter(is_known) {
        let text = fs::read_to_string(folder.join(name).join("information")).unwrap_or_default();
        let field = |key| text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        // Opening the device would wake the GPU, which takes seconds. `access` obeys the device
        // cgroup too.
        let may_open =
            |minor| access(root.join(format!("dev/nvidia{minor}")), Access::READ_OK).is_ok();
        if field("Device Minor:").is_none_or(may_open) {
            allowed.push((name, field("GPU UUID:").unwrap_or_default().to_owned()));
        }
    }
    let find = |entry: &String| match entry.parse::<usize>() {
        Ok(index) => allowed.get(index),
        Err(_) => allowed.iter().find(|gpu| entry.starts_with("GPU-") && gpu.1.starts_with(entry)),
    };
    // CUDA stops at the first entry that names no GPU.
    match listed {
        Some(listed) => listed.iter().map_while(find).map(|gpu| gpu.0.clone()).collect(),
        None => allowed.iter().map(|gpu| gpu.0.clone()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_count_only_the_gpus_that_can_be_opened() {
        let root = tempfile::tempdir().unwrap();
        let gpus =
            ["a", "b", "c"].map(|name| Peripheral { name: name.into(), ..Default::default() });
        fs::create_dir(root.path().join("dev")).unwrap();
        for (minor, Peripheral { name, .. }) in gpus.iter().enumerate() {
            let folder = root.path().join("proc/driver/nvidia/gpus").join(name);
            fs::create_dir_all(&folder).unwrap();
            let text = format!("GPU UUID: \t GPU-{name}123\nDevice Minor: \t {minor}\n");
            fs::write(folder.join("information"), text).unwrap();
            fs::write(root.path().join(format!("dev/nvidia{minor}")), "").unwrap();
        }
        fs::remove_file(root.path().join("dev/nvidia0")).unwrap();
        assert_eq!(visible(root.path(), &gpus, None), ["b", "c"]);
        for (listed, expected) in
            [("1", "c"), ("1,0", "cb"), ("GPU-b1", "b"), ("0,-1,1", "b"), ("", "")]
        {
            let listed: Vec<_> = listed.split(',').map(String::from).collect();
            assert_eq!(visible(root.path(), &gpus, Some(&listed)).concat(), expected);
        }
        fs::remove_dir_all(root.path().join("proc/driver/nvidia/gpus/b")).unwrap();
        assert_eq!(visible(root.path(), &gpus, None), ["c"]);
    }
}
