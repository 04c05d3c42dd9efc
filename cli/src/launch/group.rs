//! Runs the ranks and their descendants in one process group, which is killed when the launcher
//! exits.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{self, Pid, Signal};
use tensorlane_base::{Context, Rank, Result};

/// A shell script that leads the process group, and kills it when its standard input closes. That
/// happens however the launcher exits. The last line that it read lists the process groups that
/// ranks may have created.
const WATCHDOG: &str = "trap '' INT TERM HUP QUIT USR1 USR2 TSTP; echo
    while read line; do groups=$line; done; kill -s KILL -- $groups 0 2>/dev/null";

/// Whether this process was started with `signal` ignored.
pub fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in ours.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs in a rank between fork and exec.
fn prepare_rank() -> io::Result<()> {
    // The group is in the background, so terminal I/O would otherwise stop a rank silently.
    for signal in [libc::SIGTTOU, libc::SIGTTIN] {
        // SAFETY: ignoring a signal installs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

pub struct Group {
    watchdog: Child,
    running: BTreeMap<Rank, Child>,
}

impl Group {
    pub fn new() -> Result<Self> {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0);
        let mut watchdog = command.env_clear().spawn().context(|| "cannot start /bin/sh")?;
        // The watchdog prints a line once it is ignoring the signals that we forward.
        watchdog.stdout.take().map(|mut ready| ready.read_exact(&mut [0])).transpose()?;
        Ok(Self { watchdog, running: BTreeMap::new() })
    }

    /// Starts a rank that is not running.
    pub fn spawn(&mut self, rank: Rank, command: &mut Command) -> io::Result<&mut Child> {
        command.process_group(self.watchdog.id() as i32);
        // SAFETY: it only makes system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare_rank) }.spawn()?;
        Ok(self.running.entry(rank).or_insert(child))
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn running(&self) -> impl Iterator<Item = Rank> {
        self.running.keys().copied()
    }

    /// Sends the watchdog the pid of each running rank. A rank may lead its own process group, as
    /// `timeout` does.
    pub fn update_watchdog(&self) {
        let groups: String = self.running.values().map(|rank| format!("-{} ", rank.id())).collect();
        // This fails only if we have killed it.
        let _ =
            self.watchdog.stdin.as_ref().map(|mut pipe| pipe.write_all((groups + "\n").as_bytes()));
    }

    /// The ranks that have exited since the last call.
    pub fn reap(&mut self) -> io::Result<Vec<(Rank, ExitStatus)>> {
        let mut exits = Vec::new();
        for (&rank, child) in &mut self.running {
            exits.extend(child.try_wait()?.map(|status| (rank, status)));
        }
        exits.iter().for_each(|(rank, _)| drop(self.running.remove(rank)));
        if !exits.is_empty() {
            self.update_watchdog();
        }
        Ok(exits)
    }

    /// Signals every process. A terminating signal is followed by SIGCONT, so that a stopped
    /// process acts on it.
    pub fn signal(&self, signal: Signal) {
        // These pids cannot have been reused, since the processes are not reaped yet. The call
        // fails harmlessly for one that leads no group.
        for leader in self.running.values().chain([&self.watchdog]).map(Pid::from_child) {
            let _ = process::kill_process_group(leader, signal);
            if [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT].contains(&signal) {
                let _ = process::kill_process_group(leader, Signal::CONT);
            }
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in self.running.values_mut().chain([&mut self.watchdog]) {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
