//! Listing devices, and querying them, their ports and their GIDs.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr;
use std::sync::LazyLock;

use rdma_mummy_sys::{self as sys, ibv_device_cap_flags as Capability};
use tensorlane_soft_roce::adapter::{Profile, VENDOR_ID};
use tensorlane_soft_roce::cm::node_guid;
use tensorlane_soft_roce::{Interface, gid};

use crate::objects::{Context, Device, Raw};
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, or_errno, or_minus_one, or_null, refusal, require};
use crate::runtime;

const ETHERNET: u8 = 2;
const GRH_REQUIRED: u8 = 1;
/// One lane of EDR, which is 25 Gbit/s.
const WIDTH: u8 = 1;
const SPEED: u8 = 32;
const LINK_UP: u8 = 5;
const DISABLED: u8 = 3;
pub const DEFAULT_PKEY: u16 = 0xffff;

pub static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let device = |index| {
        let name = Profile::device_name(index);
        let fill = |raw: &mut sys::ibv_device| {
            raw.node_type = sys::ibv_node_type::IBV_NODE_CA;
            raw.transport_type = sys::ibv_transport_type::IBV_TRANSPORT_IB;
            put(&mut raw.name, &name);
            put(&mut raw.dev_name, &format!("uverbs{index}"));
            put(&mut raw.dev_path, &format!("/sys/class/infiniband_verbs/uverbs{index}"));
            put(&mut raw.ibdev_path, &format!("/sys/class/infiniband/{name}"));
        };
        // SAFETY: it is one of rdma-core's structs.
        Device { raw: unsafe { Raw::new(fill) }, private: [0; 16], index }
    };
    (0..PROFILE.devices).map(device).collect()
});

/// Writes a short text into a field of zeros.
fn put(field: &mut [c_char], text: &str) {
    field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
}

/// The code of `enum ibv_mtu` for this many bytes.
pub fn mtu_code(bytes: usize) -> u32 {
    bytes.ilog2() - 7
}

/// A device's GUID, in network order. It comes from the first address of its first port.
fn guid(device: usize) -> u64 {
    static GUIDS: LazyLock<Vec<u64>> = LazyLock::new(|| {
        let layout = PROFILE.lay_out(&Interface::list().unwrap_or_default());
        let ports = layout.into_iter().flat_map(|layout| layout.ports);
        ports.step_by(PROFILE.ports).map(|port| node_guid(port.address).to_be()).collect()
    });
    GUIDS.get(device).copied().unwrap_or(0)
}

/// Copies as much of `value` as the program's version of its struct holds, and zeroes the rest.
///
/// # Safety
///
/// `to` must be null or have room for `len` bytes.
unsafe fn copy_out<T>(value: &Raw<T>, to: *mut T, len: usize) -> Outcome {
    require!(!to.is_null(), EINVAL, "an argument is null");
    // SAFETY: the caller's promise.
    unsafe {
        to.cast::<u8>().write_bytes(0, len);
        to.cast::<u8>().copy_from_nonoverlapping(value.get().cast(), len.min(size_of::<T>()));
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut sys::ibv_device {
    or_null("ibv_get_device_list", || {
        let list = null_terminated(DEVICES.iter().map(|device| device.raw.get()))?;
        count.into_iter().for_each(|count| *count = DEVICES.len() as c_int);
        Ok(list)
    })
}

/// An array from `malloc`.
pub fn null_terminated<T>(items: impl ExactSizeIterator<Item = *mut T>) -> Outcome<*mut *mut T> {
    // SAFETY: it has room for each item, and for a null pointer after them.
    unsafe {
        let list = libc::calloc(items.len() + 1, size_of::<*mut T>()).cast::<*mut T>();
        require!(!list.is_null(), ENOMEM, "there is no memory for the list");
        items.enumerate().for_each(|(index, item)| list.add(index).write(item));
        Ok(list)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut sys::ibv_device) {
    // SAFETY: it is from `null_terminated`.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: Option<&sys::ibv_device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: Option<&Device>) -> u64 {
    device.map_or(0, |device| guid(device.index))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(device: Option<&Device>) -> c_int {
    device.map_or(-1, |device| device.index as c_int)
}

fn describe(device: usize, attr: &mut sys::ibv_device_attr) {
    let limits = &PROFILE.limits;
    let count = |limit: usize| limit.min(c_int::MAX as usize) as c_int;
    let mut capabilities = Capability::IBV_DEVICE_CURR_QP_STATE_MOD
        | Capability::IBV_DEVICE_PORT_ACTIVE_EVENT
        | Capability::IBV_DEVICE_SYS_IMAGE_GUID
        | Capability::IBV_DEVICE_RC_RNR_NAK_GEN;
    put(&mut attr.fw_ver, env!("CARGO_PKG_VERSION"));
    attr.node_guid = guid(device);
    attr.sys_image_guid = guid(0);
    attr.max_mr_size = limits.max_mr_size as u64;
    attr.page_size_cap = !0xfff;
    attr.vendor_id = VENDOR_ID;
    attr.max_qp = count(limits.max_qp);
    attr.max_qp_wr = count(limits.max_qp_wr);
    attr.max_sge = count(limits.max_sge);
    attr.max_sge_rd = count(limits.max_sge);
    attr.max_cq = count(limits.max_cq);
    attr.max_cqe = count(limits.max_cqe);
    attr.max_mr = count(limits.max_mr);
    attr.max_pd = count(limits.max_pd);
    attr.max_qp_rd_atom = count(limits.max_qp_rd_atom);
    attr.max_qp_init_rd_atom = count(limits.max_qp_rd_atom);
    attr.max_res_rd_atom = count(limits.max_qp_rd_atom.saturating_mul(limits.max_qp));
    attr.atomic_cap = sys::ibv_atomic_cap::IBV_ATOMIC_HCA;
    attr.max_ah = count(limits.max_ah);
    if limits.max_srq > 0 {
        capabilities |= Capability::IBV_DEVICE_SRQ_RESIZE;
        attr.max_srq = count(limits.max_srq);
        attr.max_srq_wr = count(limits.max_srq_wr);
        attr.max_srq_sge = count(limits.max_sge);
    }
    attr.device_cap_flags = capabilities.0;
    attr.max_pkeys = 1;
    attr.local_ca_ack_delay = 15;
    attr.phys_port_cnt = PROFILE.ports as u8;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_device_attr,
) -> c_int {
    // SAFETY: the extended struct begins with this one.
    unsafe { query_device_ex(context, ptr::null(), attr.cast(), size_of::<sys::ibv_device_attr>()) }
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut sys::ibv_context,
    _input: *const sys::ibv_query_device_ex_input,
    attr: *mut sys::ibv_device_attr_ex,
    len: usize,
) -> c_int {
    // SAFETY: the program's context, and its struct of `len` bytes.
    or_errno("ibv_query_device", || unsafe {
        let device = Context::of(context)?.owner.device;
        let whole = Raw::<sys::ibv_device_attr_ex>::new(|whole| {
            describe(device, &mut whole.orig_attr);
            whole.device_cap_flags_ex = whole.orig_attr.device_cap_flags.into();
            whole.phys_port_cnt_ex = PROFILE.ports as u32;
        });
        copy_out(&whole, attr, len)
    })
}

/// Programs that were built before the struct grew call this, and not the table's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut sys::ibv_context,
    number: u8,
    attr: *mut sys::ibv_port_attr,
) -> c_int {
    // SAFETY: every version of the struct reaches that field.
    unsafe { query_port(context, number, attr, offset_of!(sys::ibv_port_attr, port_cap_flags2)) }
}

pub unsafe extern "C" fn query_port(
    context: *mut sys::ibv_context,
    number: u8,
    attr: *mut sys::ibv_port_attr,
    len: usize,
) -> c_int {
    use sys::ibv_port_cap_flags as Flags;
    use sys::ibv_port_state::{IBV_PORT_ACTIVE, IBV_PORT_DOWN};
    // SAFETY: the program's context, and its struct of `len` bytes.
    or_errno("ibv_query_port", || unsafe {
        let index = Context::of(context)?.owner.port(number)?;
        let state = runtime::lock()?;
        let port = &state.adapter.ports()[index];
        let whole = Raw::<sys::ibv_port_attr>::new(|whole| {
            whole.state = if port.is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN };
            whole.phys_state = if port.is_up { LINK_UP } else { DISABLED };
            whole.max_mtu = mtu_code(PROFILE.mtu);
            whole.active_mtu = mtu_code(port.mtu);
            whole.gid_tbl_len = 1;
            whole.pkey_tbl_len = 1;
            whole.port_cap_flags = (Flags::IBV_PORT_CM_SUP | Flags::IBV_PORT_IP_BASED_GIDS).0;
            whole.max_msg_sz = PROFILE.limits.max_msg_sz as u32;
            whole.max_vl_num = 1;
            whole.active_width = WIDTH;
            whole.active_speed = SPEED;
            whole.link_layer = ETHERNET;
            whole.flags = GRH_REQUIRED;
        });
        copy_out(&whole, attr, len)
    })
}

/// In units of 100 Mbit/s.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port_speed(
    context: *mut sys::ibv_context,
    number: u32,
    speed: Option<&mut u64>,
) -> c_int {
    or_errno("ibv_query_port_speed", || {
        // SAFETY: the program's context.
        unsafe { Context::of(context) }?.owner.port(number)?;
        given(speed).map(|speed| *speed = 250)
    })
}

pub fn check_gid_index(index: i64) -> Outcome {
    require!(index == 0, EINVAL, "there is no GID at index {index}; a port has one, at 0");
    Ok(())
}

/// # Safety
///
/// `context` must be null or open.
unsafe fn gid_entry(
    context: *mut sys::ibv_context,
    port: u32,
    index: i64,
) -> Outcome<sys::ibv_gid_entry> {
    // SAFETY: the caller's promise.
    let found = unsafe { Context::of(context) }?.owner.port(port)?;
    check_gid_index(index)?;
    let state = runtime::lock()?;
    let interface = &state.adapter.ports()[found].interface;
    Ok(sys::ibv_gid_entry {
        gid: sys::ibv_gid { raw: gid(interface.address).octets() },
        gid_index: 0,
        port_num: port,
        gid_type: sys::IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: nix::net::if_::if_nametoindex(&*interface.name).unwrap_or(0),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut sys::ibv_context,
    port: u8,
    index: c_int,
    gid: *mut sys::ibv_gid,
) -> c_int {
    // SAFETY: the program's context and GID. pyverbs and others do not align the latter.
    or_minus_one("ibv_query_gid", || unsafe {
        *given(gid.cast::<[u8; 16]>().as_mut())? =
            gid_entry(context, port.into(), index.into())?.gid.raw;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: *mut sys::ibv_context,
    port: u8,
    index: u32,
    kind: Option<&mut u32>,
) -> c_int {
    or_minus_one("ibv_query_gid_type", || {
        // SAFETY: the program's context.
        unsafe { gid_entry(context, port.into(), index.into()) }?;
        *given(kind)? = sys::IBV_GID_TYPE_SYSFS_ROCE_V2;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut sys::ibv_context,
    port: u32,
    index: u32,
    entry: Option<&mut sys::ibv_gid_entry>,
    flags: u32,
    len: usize,
) -> c_int {
    or_errno("ibv_query_gid_ex", || {
        require!(flags == 0 && len == size_of::<sys::ibv_gid_entry>(), EINVAL, "it takes no flags");
        // SAFETY: the program's context.
        *given(entry)? = unsafe { gid_entry(context, port, index.into()) }?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut sys::ibv_context,
    entries: *mut sys::ibv_gid_entry,
    room: usize,
    flags: u32,
    len: usize,
) -> isize {
    let count = PROFILE.ports;
    let errno = or_errno("ibv_query_gid_table", || {
        require!(flags == 0 && len == size_of::<sys::ibv_gid_entry>(), EINVAL, "it takes no flags");
        require!(room >= count && !entries.is_null(), EINVAL, "the table has {count} entries");
        for index in 0..count {
            // SAFETY: the program's context, and its array of `room` entries.
            unsafe { entries.add(index).write(gid_entry(context, index as u32 + 1, 0)?) };
        }
        Ok(())
    });
    if errno == 0 { count as isize } else { -errno as isize }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut sys::ibv_context,
    port: u8,
    index: c_int,
    pkey: Option<&mut u16>,
) -> c_int {
    or_minus_one("ibv_query_pkey", || {
        // SAFETY: the program's context.
        unsafe { Context::of(context) }?.owner.port(port)?;
        require!(index == 0, EINVAL, "there is no partition key at index {index}");
        *given(pkey)? = DEFAULT_PKEY;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_pkey_index(
    context: *mut sys::ibv_context,
    port: u8,
    pkey: u16,
) -> c_int {
    or_minus_one("ibv_get_pkey_index", || {
        // SAFETY: the program's context.
        unsafe { Context::of(context) }?.owner.port(port)?;
        (pkey == DEFAULT_PKEY)
            .then_some(())
            .ok_or_else(|| refusal!(ENOENT, "the only key is 0xffff"))
    })
}
