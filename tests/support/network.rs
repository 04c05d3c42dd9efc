//! Hosts for a test: network namespaces or soft-RoCE guests, plugged into bridges in a namespace of
//! their own. Nothing reaches the machine's real network, and nothing outlives the test.
#![allow(dead_code)]

use std::io::Read;
use std::net::IpAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The subnet of each rail, as `scripts/guest.sh` has them.
const SUBNETS: [&str; 2] = ["192.0.2", "198.51.100"];

/// Runs a shell script, which must succeed, and gives what it printed.
#[track_caller]
pub fn shell(script: &str) -> String {
    shell_under(&[], script)
}

#[track_caller]
fn shell_under(wrapper: &[String], script: &str) -> String {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let output = Command::new("env").args(wrapper).args(["sh", "-ec", &script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A network namespace, held by a process that ends when its input closes.
struct Namespace(Child);

impl Namespace {
    fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        holder.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        Self(holder)
    }

    fn wrapper(&self) -> Vec<String> {
        vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", self.0.id())]
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

pub struct Network {
    switch: Namespace,
    hosts: usize,
}

pub struct Host {
    /// Goes before a command that is to run there.
    pub wrapper: Vec<String>,
    number: usize,
    namespace: Option<Namespace>,
}

impl Network {
    pub fn new() -> Self {
        let network = Self { switch: Namespace::new(), hosts: 0 };
        for rail in 0..SUBNETS.len() {
            network.shell(&format!("ip link add rail{rail} mtu 9000 up type bridge"));
        }
        network
    }

    /// As `shell`, beside the bridges.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        shell_under(&self.switch.wrapper(), script)
    }

    /// Has the bridges apply these nftables rules, in place of any before.
    #[track_caller]
    pub fn filter(&self, rules: &str) {
        let chain = format!("chain forward {{ type filter hook forward priority 0; {rules}\n}}");
        self.shell(&format!("nft 'flush ruleset; table bridge switch {{\n{chain}\n}}'"));
    }

    /// A network namespace on the first rail, with an IPv4 and an IPv6 address. Its interface cuts
    /// batches into packets, as a wire would have them.
    pub fn host(&mut self, mtu: usize) -> Host {
        self.hosts += 1;
        let number = self.hosts;
        let namespace = Namespace::new();
        let wrapper = namespace.wrapper();
        let process = namespace.0.id();
        let host = Host { wrapper, number, namespace: Some(namespace) };
        self.shell(&format!(
            "ip link add port{number} mtu 9000 master rail0 up type veth peer eth0 netns {process}"
        ));
        host.shell(&format!(
            "ip link set lo up; ip link set eth0 mtu {mtu} gso_max_segs 1 up
             ip address add {}/24 dev eth0; ip address add {}/64 dev eth0 nodad",
            host.address(0),
            host.ipv6_address()
        ));
        host.await_carrier("eth0");
        host
    }

    /// As `host`, with an IPv4 address on the second rail too.
    pub fn host_on_both_rails(&mut self, mtu: usize) -> Host {
        let host = self.host(mtu);
        let number = host.number;
        let process = host.namespace.as_ref().unwrap().0.id();
        self.shell(&format!(
            "ip link add second{number} mtu 9000 master rail1 up type veth peer eth1 netns {process}"
        ));
        host.shell(&format!(
            "ip link set eth1 mtu {mtu} gso_max_segs 1 up; ip address add {}/24 dev eth1",
            host.address(1)
        ));
        host.await_carrier("eth1");
        host
    }

    /// A host that boots for each command, with an rxe device on each of its rails.
    pub fn guest(&mut self, rails: usize) -> Host {
        self.hosts += 1;
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
        let script = folders.map(|it| it.join("scripts/guest.sh")).find(|it| it.exists()).unwrap();
        let number = self.hosts;
        let mut wrapper = self.switch.wrapper();
        wrapper.extend([script.display().to_string(), "--host".into(), number.to_string()]);
        for rail in 0..rails {
            let tap = format!("tap{number}-{rail}");
            self.shell(&format!("ip tuntap add {tap} mode tap"));
            self.shell(&format!("ip link set {tap} mtu 9000 master rail{rail} up"));
            wrapper.extend(["--tap".into(), tap]);
        }
        Host { wrapper, number, namespace: None }
    }
}

impl Host {
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        shell_under(&self.wrapper, script)
    }

    /// Answers every TCP segment from another host with a reset, for this long.
    pub fn reset_tcp(&self, time: Duration) {
        let chain = "chain input { type filter hook input priority 0";
        self.shell(&format!(
            "nft 'table inet resets {{ {chain}; iif != lo tcp flags & rst == 0 reject with tcp reset; }}; }}'
             sleep {}; nft delete table inet resets",
            time.as_secs_f64()
        ));
    }

    /// Limits what it sends on the first rail to `mbit` Mbit/s, and to less for some `peers`.
    pub fn throttle(&self, mbit: u32, peers: &[(&Host, u32)]) {
        self.throttle_rail(0, mbit, peers);
    }

    pub fn throttle_rail(&self, rail: usize, mbit: u32, peers: &[(&Host, u32)]) {
        let device = format!("dev eth{rail}");
        let class = |id, mbit| {
            format!(
                "tc class add {device} parent 1: classid 1:{id} htb rate {mbit}mbit burst 32k cburst 32k quantum 9100\n"
            )
        };
        let mut script = format!("tc qdisc del {device} root 2>/dev/null || true\n");
        script +=
            &format!("tc qdisc add {device} root handle 1: htb default 1\n{}", class(1, mbit));
        for (id, (peer, mbit)) in (2..).zip(peers) {
            let filter =
                format!("protocol ip u32 match ip dst {} flowid 1:{id}", peer.address(rail));
            script += &format!("{}tc filter add {device} parent 1: {filter}\n", class(id, *mbit));
        }
        self.shell(&script);
    }

    /// The kernel may take a moment to count a link as running.
    fn await_carrier(&self, interface: &str) {
        self.shell(&format!(
            "until ip link show {interface} | grep -q 'state UP'; do sleep 0.01; done"
        ));
    }

    /// On the first rail.
    pub fn ipv6_address(&self) -> IpAddr {
        format!("2001:db8::{}", self.number).parse().unwrap()
    }

    pub fn address(&self, rail: usize) -> IpAddr {
        format!("{}.{}", SUBNETS[rail], self.number).parse().unwrap()
    }
}
