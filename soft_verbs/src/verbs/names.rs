//! The calls that touch no device: names and rates of codes, and files of sysfs. A program that
//! opens the library by name finds only what is defined here. Scripts match on these texts, so they
//! are rdma-core's.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::refusal::{Refusal, or_minus_one, require};

/// Defines a call that gives the text at its argument's place, counted from `first`.
macro_rules! names {
    ($name:ident, $first:literal, $unknown:literal, $texts:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(code: u32) -> *const c_char {
            let texts: &[&CStr] = &$texts;
            texts.get(code.wrapping_sub($first) as usize).unwrap_or(&$unknown).as_ptr()
        }
    };
}

names!(
    ibv_node_type_str,
    1,
    c"unknown",
    [
        c"InfiniBand channel adapter",
        c"InfiniBand switch",
        c"InfiniBand router",
        c"iWARP NIC",
        c"usNIC",
        c"usNIC UDP",
        c"unspecified",
    ]
);

names!(
    ibv_port_state_str,
    0,
    c"unknown",
    [c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer",]
);

names!(
    ibv_event_type_str,
    0,
    c"unknown",
    [
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
        c"WQ fatal",
    ]
);

names!(
    ibv_wc_status_str,
    0,
    c"unknown",
    [
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
        c"TM error",
        c"TM software rendezvous",
    ]
);

names!(
    rdma_event_str,
    0,
    c"UNKNOWN EVENT",
    [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ]
);

/// For each `enum ibv_rate` from 2: its Mbit/s, and its multiple of 2.5 Gbit/s or -1.
const RATES: [[c_int; 2]; 23] = [
    [2_500, 1],
    [10_000, 4],
    [30_000, 12],
    [5_000, 2],
    [20_000, 8],
    [40_000, 16],
    [60_000, 24],
    [80_000, 32],
    [120_000, 48],
    [14_062, -1],
    [56_250, -1],
    [112_500, -1],
    [168_750, -1],
    [25_781, -1],
    [103_125, -1],
    [206_250, -1],
    [309_375, -1],
    [28_125, 11],
    [53_125, 20],
    [425_000, 160],
    [637_500, 240],
    [850_000, 320],
    [1_275_000, 480],
];

fn rate_to(column: usize, rate: u32) -> c_int {
    RATES.get(rate.wrapping_sub(2) as usize).map_or(-1, |row| row[column])
}

fn to_rate(column: usize, value: c_int) -> u32 {
    RATES
        .iter()
        .position(|row| value > 0 && row[column] == value)
        .map_or(0, |place| place as u32 + 2)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mbps(rate: u32) -> c_int {
    rate_to(0, rate)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mult(rate: u32) -> c_int {
    rate_to(1, rate)
}

#[unsafe(no_mangle)]
extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> u32 {
    to_rate(0, mbps)
}

#[unsafe(no_mangle)]
extern "C" fn mult_to_ibv_rate(multiple: c_int) -> u32 {
    to_rate(1, multiple)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Gives the length of the file's text, without its last newline.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    buffer: *mut u8,
    room: usize,
) -> c_int {
    let mut len = 0;
    // SAFETY: the program's two strings, and its buffer of `room` bytes.
    let status = or_minus_one("ibv_read_sysfs_file", || unsafe {
        require!(
            !folder.is_null() && !file.is_null() && !buffer.is_null(),
            EINVAL,
            "an argument is null"
        );
        let path = |text| Path::new(OsStr::from_bytes(CStr::from_ptr(text).to_bytes()));
        let bytes = std::fs::read(path(folder).join(path(file))).map_err(|_| Refusal::last())?;
        let text = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        len = text.len();
        require!(len < room, EOVERFLOW, "the file has {len} bytes, and the buffer {room}");
        buffer.copy_from_nonoverlapping(text.as_ptr(), len);
        buffer.add(len).write(0);
        Ok(())
    });
    if status == 0 { len as c_int } else { status }
}
