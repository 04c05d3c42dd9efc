//! The part of libfabric's binary interface that we use. Nearly all of its calls are inline functions
//! that go through tables in each object, so only a few symbols are loaded.
//!
//! Later versions only add fields at the ends. What libfabric allocates is therefore declared up to
//! the last field that we need, and what we allocate has spare room.

use std::ffi::{c_char, c_int, c_void};

// Capabilities, which also serve as access rights and as the directions of a binding.
pub const FI_MSG: u64 = 1 << 1;
pub const FI_RMA: u64 = 1 << 2;
pub const FI_READ: u64 = 1 << 8;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_REMOTE_READ: u64 = 1 << 12;

// Modes.
pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_CONTEXT: u64 = 1 << 59;
pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;

// Members of enumerations.
pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_SAFE: c_int = 1;
pub const FI_PROGRESS_MANUAL: c_int = 2;
pub const FI_RM_ENABLED: c_int = 2;
pub const FI_AV_TABLE: c_int = 2;
pub const FI_CQ_FORMAT_MSG: c_int = 2;
pub const FI_WAIT_NONE: c_int = 0;
pub const FI_WAIT_FD: c_int = 3;
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_SOCKADDR: u32 = 1;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_ADDR_STR: u32 = 9;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;

// Errors. The others are the system's.
pub const FI_EAVAIL: c_int = 259;
pub const FI_ENOKEY: c_int = 266;

/// Any address, or none.
pub const FI_ADDR_UNSPEC: u64 = u64::MAX;

/// A field or a table entry that we do not use.
type Unused = *const c_void;

/// `struct fi_info`.
#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    _dest_addrlen: usize,
    pub src_addr: *const u8,
    _dest_addr_and_handle: [Unused; 2],
    pub tx_attr: *mut TxAttr,
    pub rx_attr: *mut RxAttr,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    _flags: [u64; 5],
    pub inject_size: usize,
    pub size: usize,
}

#[repr(C)]
pub struct RxAttr {
    _flags: [u64; 5],
    _total_buffered_recv: usize,
    pub size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
    _protocol_and_version: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: Unused,
    pub name: *const c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    _av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric: Unused,
    pub name: *const c_char,
    pub prov_name: *const c_char,
}

/// `struct fi_av_attr`.
#[derive(Default)]
#[repr(C)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub rest: [u64; 8],
}

/// `struct fi_cq_attr`.
#[derive(Default)]
#[repr(C)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub rest: [u64; 6],
}

/// `struct fi_cq_msg_entry`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CqEntry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
}

/// `struct fi_cq_err_entry`.
#[derive(Default)]
#[repr(C)]
pub struct CqError {
    pub context: usize,
    _of_the_operation: [u64; 6],
    pub err: c_int,
    pub prov_errno: c_int,
    _rest: [u64; 6],
}

/// `struct fi_eq_attr`.
pub type EqAttr = [u64; 8];

/// `struct fi_eq_err_entry`.
pub type EqError = [u64; 12];

/// `struct fid`, with which every object begins.
#[repr(C)]
pub struct Fid {
    _class: usize,
    _context: Unused,
    pub ops: *const FidOps,
}

#[repr(C)]
pub struct FidOps {
    _size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, other: *mut Fid, flags: u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, command: c_int, argument: *mut c_void) -> c_int,
}

/// Opens an object of type `T`, with attributes `A`, from its parent `P`.
type Open<P, A, T> = unsafe extern "C" fn(*mut P, *mut A, *mut *mut T, *mut c_void) -> c_int;

#[repr(C)]
pub struct Fabric {
    _fid: Fid,
    pub ops: *const FabricOps,
}

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: Open<Fabric, Info, Domain>,
    _passive_ep: Unused,
    pub eq_open: Open<Fabric, EqAttr, Eq>,
    _wait_open: Unused,
    pub trywait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, count: c_int) -> c_int,
}

#[repr(C)]
pub struct Domain {
    _fid: Fid,
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av_open: Open<Domain, AvAttr, Av>,
    pub cq_open: Open<Domain, CqAttr, Cq>,
    pub endpoint: Open<Domain, Info, Ep>,
}

#[repr(C)]
pub struct MrOps {
    _size: usize,
    pub reg: unsafe extern "C" fn(
        *mut Fid,
        bytes: *const u8,
        len: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        *mut *mut Mr,
        context: *mut c_void,
    ) -> c_int,
}

#[repr(C)]
pub struct Mr {
    _fid: Fid,
    pub descriptor: *mut c_void,
    pub key: u64,
}

#[repr(C)]
pub struct Av {
    _fid: Fid,
    pub ops: *const AvOps,
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(
        *mut Av,
        names: *const u8,
        count: usize,
        addresses: *mut u64,
        flags: u64,
        context: *mut c_void,
    ) -> c_int,
}

#[repr(C)]
pub struct Cq {
    _fid: Fid,
    pub ops: *const CqOps,
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, count: usize) -> isize,
    _readfrom: Unused,
    pub readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, flags: u64) -> isize,
}

#[repr(C)]
pub struct Eq {
    _fid: Fid,
    pub ops: *const EqOps,
}

#[repr(C)]
pub struct EqOps {
    _size: usize,
    _read: Unused,
    pub readerr: unsafe extern "C" fn(*mut Eq, *mut EqError, flags: u64) -> isize,
}

#[repr(C)]
pub struct Ep {
    _fid: Fid,
    pub ops: *const EpOps,
    pub cm: *const CmOps,
    pub msg: *const MsgOps,
    pub rma: *const RmaOps,
}

#[repr(C)]
pub struct EpOps {
    _size: usize,
    _cancel_and_getopt: [Unused; 2],
    pub setopt:
        unsafe extern "C" fn(*mut Fid, level: c_int, name: c_int, *const c_void, usize) -> c_int,
}

#[repr(C)]
pub struct CmOps {
    _size: usize,
    _setname: Unused,
    pub getname: unsafe extern "C" fn(*mut Fid, name: *mut u8, len: *mut usize) -> c_int,
}

type Transfer = unsafe extern "C" fn(
    *mut Ep,
    bytes: *mut u8,
    len: usize,
    descriptor: *mut c_void,
    peer: u64,
    context: *mut c_void,
) -> isize;

#[repr(C)]
pub struct MsgOps {
    _size: usize,
    pub recv: Transfer,
    _other_receives: [Unused; 2],
    pub send: Transfer,
    _other_sends: [Unused; 2],
    pub inject: unsafe extern "C" fn(*mut Ep, bytes: *const u8, len: usize, peer: u64) -> isize,
}

#[repr(C)]
pub struct RmaOps {
    _size: usize,
    pub read: unsafe extern "C" fn(
        *mut Ep,
        into: *mut u8,
        len: usize,
        descriptor: *mut c_void,
        peer: u64,
        address: u64,
        key: u64,
        context: *mut c_void,
    ) -> isize,
}
