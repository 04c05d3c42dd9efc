//! Writes that a signal or a limit stops. strace places the signal, at each system call in turn.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::unix::process::{CommandExt, ExitStatusExt};

use rustix::process::{Resource, Rlimit, setrlimit};
use tensorlane_debugger::dumps;
use tensorlane_formats::checkpoint::{self, FileSystem, Item, Merge, Reader};

use super::*;

/// One of these comes just before or just after every change to a folder or a file's content.
const CALLS: [&str; 6] = ["mkdirat", "flock", "fsync", "linkat", "?renameat,renameat2", "unlinkat"];

/// What the folder's file system can do.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Local,
    /// As NFS: no `O_TMPFILE`.
    NamedFilesOnly,
    /// As FAT, and object stores under FUSE: no hard links either.
    NoLinks,
}

impl Kind {
    /// Has the kernel refuse `command` what such a file system would.
    fn imitate(self, command: &mut Command) {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
        if self == Self::Local {
            return;
        }
        let op = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
        let refused_call = if self == Self::NoLinks { libc::SYS_linkat as u32 } else { u32::MAX };
        let third_argument = std::mem::offset_of!(libc::seccomp_data, args) as u32 + 16;
        let mut filter = [
            op(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
            op(BPF_JMP | BPF_JEQ, refused_call, 3, 0),
            op(BPF_JMP | BPF_JEQ, libc::SYS_openat as u32, 0, 3),
            op(BPF_LD | BPF_W | BPF_ABS, third_argument, 0, 0),
            op(BPF_JMP | BPF_JSET, (libc::O_TMPFILE & !libc::O_DIRECTORY) as u32, 0, 1),
            op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32, 0, 0),
            op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        ];
        let install = move || {
            rustix::thread::set_no_new_privs(true)?;
            let program =
                libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            // SAFETY: the program points to as many instructions as it says.
            match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }
            {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        };
        // SAFETY: it only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(install) };
    }
}

/// A graph whose node `done` is a tensor of `value`, and a folder to run it in.
struct Scene {
    top: TempDir,
    kind: Kind,
}

fn constant(name: &str, dtype: &str, dims: &[usize], values: &str) -> String {
    let shape = String::from_iter(dims.iter().map(|it| format!("dim {{ size: {it} }}")));
    format!(
        "node {{ name: '{name}' op: 'Const' attr {{ key: 'dtype' value {{ type: {dtype} }} }}
            attr {{ key: 'value' value {{ tensor {{ dtype: {dtype} tensor_shape {{ {shape} }} {values} }} }} }} }}"
    )
}

fn texts(name: &str, dims: &[usize], all: impl IntoIterator<Item = String>) -> String {
    let values = String::from_iter(all.into_iter().map(|it| format!("string_val: '{it}' ")));
    constant(name, "DT_STRING", dims, &values)
}

fn identity(name: &str, inputs: &str) -> String {
    let dtype = "attr { key: 'T' value { type: DT_INT32 } }";
    format!("node {{ name: '{name}' op: 'Identity' input: [{inputs}] {dtype} }}")
}

/// Saves the tensor `x` under `count` names, as the checkpoint `model`.
fn saving(count: usize) -> String {
    let inputs = ", 'x'".repeat(count);
    let dtypes = "type: DT_INT32 ".repeat(count);
    texts("prefix", &[], ["model".into()])
        + &texts("names", &[count], (0..count).map(|it| format!("v{it}")))
        + &texts("slices", &[count], (0..count).map(|_| String::new()))
        + &format!(
            "node {{ name: 'write' op: 'SaveV2' input: ['prefix', 'names', 'slices' {inputs}]
                attr {{ key: 'dtypes' value {{ list {{ {dtypes} }} }} }} }}"
        )
        + &identity("done", "'x', '^write'")
}

fn merging(shards: usize) -> String {
    texts("prefix", &[], ["model".into()])
        + &texts("parts", &[shards], (0..shards).map(|it| format!("parts/{it}")))
        + "node { name: 'write' op: 'MergeV2Checkpoints' input: ['parts', 'prefix'] }"
        + &identity("done", "'x', '^write'")
}

/// A way to write the checkpoint `model`, with a tensor in each shard.
#[derive(Clone, Copy, Debug)]
enum Save {
    Plain,
    Sharded(usize),
}

impl Save {
    fn shards(self) -> usize {
        if let Self::Sharded(count) = self { count } else { 1 }
    }

    fn file_names(self) -> Vec<String> {
        let count = self.shards();
        let shards = (0..count).map(|it| format!("model.data-{it:05}-of-{count:05}"));
        shards.chain(["model.index".into()]).collect()
    }
}

fn save_here(prefix: &Path, shard: usize, value: i32) {
    let name = format!("v{shard}");
    let item = Item { name: name.as_bytes(), slice: None, tensor: &Tensor::scalar(value) };
    checkpoint::write(&FileSystem, prefix, &[item]).unwrap();
}

impl Scene {
    fn new(kind: Kind) -> Self {
        // Thousands of syncs would take minutes on a disk.
        let scene = Self { top: TempDir::new_in("/dev/shm").unwrap(), kind };
        fs::create_dir(scene.folder()).unwrap();
        scene
    }

    fn folder(&self) -> PathBuf {
        self.top.path().join("work")
    }

    /// Every file below the folder, by its path there.
    fn files(&self) -> Vec<String> {
        let mut folders = vec![self.folder()];
        let mut files = Vec::new();
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                let name = path.strip_prefix(self.folder()).unwrap().display().to_string();
                assert!(!name.starts_with('.') && !name.contains("/."), "{name} is hidden");
                if path.is_dir() { folders.push(path) } else { files.push(name) }
            }
        }
        files.sort();
        files
    }

    fn copy(&self) -> Self {
        let copy = Self::new(self.kind);
        succeeds(Command::new("cp").arg("-aT").args([self.folder(), copy.folder()]));
        copy
    }

    fn set_graph(&self, value: i32, dims: &[usize], nodes: &str) {
        let graph = constant("x", "DT_INT32", dims, &format!("int_val: {value}")) + nodes;
        fs::write(self.top.path().join("graph.pbtxt"), graph).unwrap();
    }

    fn command(&self, wrapper: &str, flags: &str) -> Command {
        let mut command = Command::new("env");
        command.args(wrapper.split_whitespace()).arg(env!("CARGO_BIN_EXE_tensorlane"));
        command.args("run -n 1 ../graph.pbtxt --fetch done".split(' '));
        command.args(flags.split_whitespace()).current_dir(self.folder());
        self.kind.imitate(&mut command);
        command
    }

    /// Runs the graph, with `signal` at the `nth` of `call`. Says whether there were so many.
    fn interrupt(&self, flags: &str, signal: &str, call: &str, nth: usize) -> bool {
        let strace = format!(
            "strace -f -o ../calls -e trace={call} -e inject={call}:signal={signal}:when={nth}"
        );
        let output = self.command(&strace, flags).output().unwrap();
        assert!(output.status.success() || output.status.signal().is_some(), "{output:?}");
        fs::read_to_string(self.top.path().join("calls")).unwrap().contains(&format!("SIG{signal}"))
    }

    /// A copy of the scene as `signal` leaves it at each point of a run. `prepare` comes first.
    fn each_interruption(&self, flags: &str, signal: &str, prepare: impl Fn(&Self)) -> Vec<Self> {
        let attempt = |call, nth| {
            let copy = self.copy();
            prepare(&copy);
            copy.interrupt(flags, signal, call, nth).then_some(copy)
        };
        let at_each = |call| (1..).map_while(move |nth| attempt(call, nth));
        CALLS.into_iter().flat_map(at_each).collect()
    }

    /// Sets up for a run that saves `value`.
    fn prepare(&self, save: Save, value: i32) {
        let Save::Sharded(shards) = save else { return self.set_graph(value, &[], &saving(1)) };
        for shard in 0..shards {
            save_here(&self.folder().join(format!("parts/{shard}")), shard, value);
        }
        self.set_graph(value, &[], &merging(shards));
    }

    fn save(&self, save: Save, value: i32) {
        self.prepare(save, value);
        succeeds(&mut self.command("", ""));
    }

    /// The checkpoint's tensors, in order; none if there is no checkpoint.
    fn restore(&self) -> Vec<i32> {
        let prefix = self.folder().join("model");
        if !prefix.with_extension("index").exists() {
            return Vec::new();
        }
        let reader = Reader::open(&FileSystem, &prefix).unwrap();
        let read = |name| reader.read(name, None, &Heap).unwrap().as_slice::<i32>().unwrap()[0];
        reader.keys().map(read).collect()
    }

    /// Kills a save at each point. Gives one scene for each state that this leaves.
    fn kill_each(&self, save: Save, value: i32) -> Vec<Self> {
        let either = BTreeSet::from([self.restore(), vec![value; save.shards()]]);
        let mut all = self.each_interruption("", "KILL", |it| it.prepare(save, value));
        let restored = BTreeSet::from_iter(all.iter().map(Self::restore));
        assert_eq!(restored, either, "{save:?} over {:?} on {:?}", self.files(), self.kind);
        let mut seen = BTreeSet::new();
        all.retain(|it| seen.insert((it.files(), it.restore())));
        all
    }

    /// The next save must succeed, and leave an ordinary checkpoint and nothing else.
    fn check_next_save(&self, save: Save) {
        let before = self.files();
        self.save(save, 9);
        assert_eq!(self.restore(), vec![9; save.shards()]);
        assert_eq!(self.files(), save.file_names(), "after {before:?} on {:?}", self.kind);
    }
}

fn kill_saves(kind: Kind, pairs: &[(Option<Save>, Save)]) {
    for &(old, new) in pairs {
        let scene = Scene::new(kind);
        old.into_iter().for_each(|old| scene.save(old, 1));
        scene.kill_each(new, 2).iter().for_each(|killed| killed.check_next_save(new));
    }
}

#[test]
fn a_killed_save_leaves_the_old_checkpoint_or_the_new() {
    use Save::*;
    let same_shards = [(None, Plain), (Some(Plain), Plain), (Some(Sharded(2)), Sharded(2))];
    kill_saves(Kind::Local, &same_shards);
    kill_saves(Kind::Local, &[(Some(Sharded(2)), Plain), (Some(Plain), Sharded(2))]);
}

#[test]
fn so_it_does_where_files_need_names_or_cannot_be_linked() {
    kill_saves(Kind::NamedFilesOnly, &[(Some(Save::Plain), Save::Plain)]);
    kill_saves(Kind::NoLinks, &[(Some(Save::Sharded(2)), Save::Sharded(2))]);
}

#[test]
fn so_does_the_save_after_a_killed_one() {
    let scene = Scene::new(Kind::Local);
    scene.save(Save::Plain, 1);
    // These have shards under two counts, either of which may be the one that the index names.
    let is_midway = |it: &&Scene| it.files().iter().filter(|it| it.contains(".data-")).count() == 3;
    let once = scene.kill_each(Save::Plain, 2);
    let mut seen = BTreeSet::new();
    for killed in once.iter().filter(is_midway).filter(|it| seen.insert(it.restore())) {
        killed.kill_each(Save::Plain, 3).iter().for_each(|it| it.check_next_save(Save::Plain));
    }
    assert_eq!(seen.len(), 2);
}

#[test]
fn a_save_that_is_asked_to_end_leaves_only_a_checkpoint() {
    for (kind, signal) in [(Kind::Local, "INT"), (Kind::NamedFilesOnly, "TERM")] {
        let scene = Scene::new(kind);
        scene.save(Save::Plain, 1);
        let all = scene.each_interruption("", signal, |it| it.prepare(Save::Plain, 2));
        assert!(all.len() > 10);
        for ended in all {
            assert_eq!(ended.files(), Save::Plain.file_names());
            assert!(matches!(ended.restore()[..], [1 | 2]));
        }
    }
}

#[test]
fn saves_of_one_checkpoint_take_turns() {
    let scene = Scene::new(Kind::Local);
    let prefix = &scene.folder().join("model");
    std::thread::scope(|scope| {
        for value in 0..4 {
            scope.spawn(move || (0..50).for_each(|_| save_here(prefix, 0, value)));
        }
    });
    assert!(matches!(scene.restore()[..], [0..4]));
    assert_eq!(scene.files(), Save::Plain.file_names());

    // Names that only look like its own are left alone.
    let others =
        ["model.data-0-of-2", "model.data-00000-of-00002.old", "model2.data-00000-of-00002"];
    others.iter().for_each(|name| fs::write(scene.folder().join(name), "").unwrap());
    checkpoint::merge(&FileSystem, &[prefix], prefix, Merge::default()).unwrap();
    assert_eq!((scene.restore().len(), scene.files().len()), (1, 2 + others.len()));
}

#[test]
fn interrupted_outputs_traces_and_dumps_are_whole_and_leave_nothing_hidden() {
    const FLAGS: &str = "--out o.safetensors --trace t.json --dump dumps --watch done";
    let set = |scene: &Scene, value| scene.set_graph(value, &[], &identity("done", "'x'"));
    let drafts = |scene: &Scene| scene.files().iter().filter(|it| it.contains("-draft-")).count();
    for (kind, signal) in [
        (Kind::Local, "KILL"),
        (Kind::Local, "INT"),
        (Kind::NamedFilesOnly, "KILL"),
        (Kind::NoLinks, "TERM"),
    ] {
        let scene = Scene::new(kind);
        set(&scene, 1);
        succeeds(&mut scene.command("", FLAGS));
        let all = scene.each_interruption(FLAGS, signal, |it| set(it, 2));
        assert!(all.len() > 10);
        for ended in all {
            let folder = ended.folder();
            let out = safetensors::read(&folder.join("o.safetensors"), &Heap).unwrap();
            assert!(matches!(out[0].1.as_slice(), Ok([1 | 2])));
            let trace = fs::read(folder.join("t.json")).unwrap();
            assert!(serde_json::from_slice::<serde_json::Value>(&trace).is_ok());
            let dumps = dumps::list(&folder.join("dumps")).unwrap();
            assert!(!dumps.is_empty() && dumps.iter().all(|it| it.read().unwrap().is_some()));
            // Nothing can run at SIGKILL, so what it leaves is for the next run to remove.
            if signal == "KILL" && drafts(&ended) > 0 {
                succeeds(&mut ended.command("", FLAGS));
            }
            assert_eq!(drafts(&ended), 0, "{:?} on {kind:?} at SIG{signal}", ended.files());
        }
    }
}

#[test]
fn the_limit_on_file_size_is_an_error_with_its_figures() {
    // The arenas are files too, so it must leave room for them.
    const LIMIT: u64 = 64 << 20;
    const COPIES: usize = 100;
    let scene = Scene::new(Kind::Local);
    let limited = |flags: &str| {
        let mut command = scene.command("", flags);
        let limit = Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) };
        // SAFETY: it only makes a system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
        command
    };
    let words = |name, need| [name, need, "the file size limit is", "ulimit -f"];
    scene.save(Save::Plain, 1);
    scene.set_graph(2, &[1 << 18], &saving(COPIES));
    fails(&mut limited(""), &words("model.data", "is 64 MiB, and this needs a file of 100 MiB"));

    let copies = String::from_iter((0..COPIES).map(|it| identity(&format!("c{it}"), "'x'")));
    scene.set_graph(2, &[1 << 18], &(copies + &identity("done", "'x'")));
    let fetches = String::from_iter((0..COPIES).map(|it| format!("--fetch c{it} ")));
    fails(
        &mut limited(&(fetches + "--out o.safetensors")),
        &words("o.safetensors", "a file of 101 MiB"),
    );
    assert_eq!((scene.restore(), scene.files()), (vec![1], Save::Plain.file_names()));

    let log = fs::File::options().create(true).append(true).open(scene.folder().join("log"));
    let log = log.and_then(|log| log.set_len(LIMIT - 1).map(|()| log)).unwrap();
    fails(
        limited("").stdout(log),
        &words("standard output", "is 67108864 bytes, and this needs a file of 671"),
    );
}
