//! Machines that do not exist, as hwloc's XML.
#![allow(dead_code)]

use std::fmt::Write;

/// One NUMA node in a package of its own.
pub struct Socket {
    pub number: usize,
    pub cores: usize,
    /// For each PCI switch, `g` for each GPU under it and `n` for each NIC. `|` parts host bridges.
    /// `e` is an EFA, and `s` a Slingshot NIC with no device under it.
    pub bus: &'static str,
}

fn bitmap(bits: impl Iterator<Item = usize>) -> String {
    let mask = bits.fold(0u128, |mask, bit| mask | 1 << bit);
    let words = (0..4).rev().map(|word| format!("{:#010x}", (mask >> (32 * word)) as u32));
    words.skip_while(|word| word == "0x00000000").collect::<Vec<_>>().join(",")
}

fn sets(cpus: &[usize], nodes: &[usize]) -> String {
    let cpus = bitmap(cpus.iter().copied());
    let nodes = bitmap(nodes.iter().copied());
    format!(
        r#"cpuset="{cpus}" complete_cpuset="{cpus}" nodeset="{nodes}" complete_nodeset="{nodes}""#
    )
}

/// Core `c` of `n` has the processors `c` and `n + c`. NICs are `nic0` and on, and GPUs are
/// `0000:0B:00.0`, where `B` counts the peripherals from 1. `distances` is a matrix, or empty.
pub fn machine(sockets: &[Socket], distances: &[u64]) -> String {
    let total: usize = sockets.iter().map(|socket| socket.cores).sum();
    let threads = |first, count| {
        (first..first + count).flat_map(|core| [core, total + core]).collect::<Vec<_>>()
    };
    let numbers: Vec<_> = sockets.iter().map(|socket| socket.number).collect();
    let mut xml = String::new();
    let mut line = |text: String| writeln!(xml, "{text}").unwrap();
    let open = |kind: &str, index: usize, sets: &str| {
        format!(r#"<object type="{kind}" os_index="{index}" {sets}>"#)
    };
    let close = || String::from("</object>");
    line(r#"<?xml version="1.0" encoding="UTF-8"?>"#.into());
    line(r#"<topology version="2.0">"#.into());
    line(open("Machine", 0, &sets(&threads(0, total), &numbers)));
    let mut first = 0;
    let mut bus = 0;
    let mut nics = 0;
    for (index, &Socket { number, cores, bus: wiring }) in sockets.iter().enumerate() {
        let all = sets(&threads(first, cores), &[number]);
        line(open("Package", index, &all));
        line(open("NUMANode", number, &format!(r#"{all} local_memory="1073741824""#)) + &close());
        for core in first..first + cores {
            line(open("Core", core, &sets(&threads(core, 1), &[number])));
            for cpu in threads(core, 1) {
                line(open("PU", cpu, &sets(&[cpu], &[number])) + &close());
            }
            line(close());
        }
        first += cores;
        for bridge in wiring.split('|').filter(|bridge| !bridge.is_empty()) {
            line(
                r#"<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-ff]">"#
                    .into(),
            );
            for switch in bridge.split(' ') {
                line(r#"<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[00-ff]" pci_busid="0000:00:01.0" pci_type="0604 [8086:0001] [0000:0000] 00">"#.into());
                for device in switch.chars() {
                    bus += 1;
                    let kind = match device {
                        'g' => "0302 [10de:20b0]",
                        'e' => "0200 [1d0f:efa1]",
                        's' => "0200 [17db:0501]",
                        _ => "0207 [15b3:101b]",
                    };
                    line(format!(
                        r#"<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0" pci_type="{kind} [0000:0000] 00">"#
                    ));
                    if matches!(device, 'n' | 'e') {
                        line(format!(r#"<object type="OSDev" name="nic{nics}" osdev_type="3"/>"#));
                        nics += 1;
                    }
                    line(close());
                }
                line(close());
            }
            line(close());
        }
        line(close());
    }
    line(close());
    if !distances.is_empty() {
        let list = |tag: &str, items: String| {
            format!(r#"<{tag} length="{}">{items}</{tag}>"#, items.len())
        };
        line(format!(
            r#"<distances2 type="NUMANode" nbobjs="{}" kind="5" indexing="os">"#,
            sockets.len()
        ));
        line(list("indexes", numbers.iter().map(|it| format!("{it} ")).collect()));
        line(list("u64values", distances.iter().map(|it| format!("{it} ")).collect()));
        line("</distances2>".into());
    }
    xml + "</topology>\n"
}

/// Two sockets of four cores, whose nodes are 0 and 8.
pub fn two_sockets(first: &'static str, second: &'static str) -> String {
    machine(&[(0, first), (8, second)].map(|(number, bus)| Socket { number, cores: 4, bus }), &[])
}
